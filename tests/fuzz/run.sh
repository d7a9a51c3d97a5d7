#!/usr/bin/env bash
# Fuzzes each reader with libFuzzer, ASan and UBSan. Needs clang and its runtime (libclang-rt-dev).
#   tests/fuzz/run.sh [SECONDS [TARGET...]]
set -euo pipefail
cd "$(dirname "$0")/../.."
seconds=${1:-180}
shift || true

cmake -S . -B build-fuzz -G Ninja -DKILN_FUZZ=ON -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_COMPILER="${CXX:-clang++}" \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -D_GLIBCXX_ASSERTIONS -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all"
cmake --build build-fuzz --target fuzzers

programs=("${@/#/build-fuzz/bin/fuzz_}")
(($#)) || programs=(build-fuzz/bin/fuzz_*)
for program in "${programs[@]}"; do
  corpus=build-fuzz/corpus/${program##*/}
  mkdir -p "$corpus"
  "$program" -max_total_time="$seconds" -max_len=16384 -timeout=10 -malloc_limit_mb=256 \
    -artifact_prefix="$corpus-" -print_final_stats=1 "$corpus"
done
