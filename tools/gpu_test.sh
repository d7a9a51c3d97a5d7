#!/usr/bin/env bash
# Runs every GPU test that is built in build/bin, then a small subset under compute-sanitizer.
# It builds nothing and needs no CMake, so a build can be copied to the machine with the GPU.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 1

log=$(mktemp)
trap 'rm -f "$log"' EXIT
passed=0 skipped=0 failures=()

count() { sed -n "s/^\[ *$1 *\] \([0-9]*\) tests\?[.,].*/\1/p" "$log" | tail -n 1 | grep . || echo 0; }

run() {
  local name=$1
  shift
  echo "== $name"
  "$@" --gtest_brief=1 2>&1 | tee "$log" || failures+=("$name")
  passed=$((passed + $(count PASSED)))
  skipped=$((skipped + $(count SKIPPED)))
}

for test in build/bin/*_gpu_test; do
  [[ -x $test ]] || { echo "No GPU tests are built; run tools/test.sh first." >&2; exit 1; }
  run "${test##*/}" "$test"
done

sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer)
if [[ -z $sanitizer ]]; then
  echo "compute-sanitizer was not found, so its subset did not run."
elif ((passed > 0)); then
  # The driver's refusals are Kiln's to report, so only the kernels are checked.
  run compute-sanitizer env KILN_TEST_IN_PROCESS=1 \
    "$sanitizer" --tool memcheck --report-api-errors no --error-exitcode 1 \
    build/bin/conv_random_gpu_test --gtest_filter=ConvSuite.SmallProblems
fi

echo "GPU tests: $passed passed, $skipped skipped, failures in: ${failures[*]:-none}"
((passed > 0 && ${#failures[@]} == 0))
