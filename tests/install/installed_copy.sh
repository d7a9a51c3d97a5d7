#!/usr/bin/env bash
# Installs a build, moves the installation, and uses it from outside the checkout.
# usage: installed_copy.sh BUILD CMAKE COMPILER
set -euo pipefail
build=$1 cmake=$2 compiler=$3
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$cmake" --install "$build" --prefix "$scratch/first" >/dev/null
mv "$scratch/first" "$scratch/kiln"
cp -r examples tests/install/{consumer,exports.txt} tests/data/saxpy.kpack "$scratch"
cd "$scratch"
export KILN_CACHE_DIR=$scratch/cache
# Wheels are found from within the build folder only.
if [[ -d $build/cuda ]]; then export KILN_NVRTC=${KILN_NVRTC:-$build/cuda}; fi
kiln/bin/kiln --version

"$cmake" -S consumer -B built -DEXAMPLES="$scratch/examples" -DPACK="$scratch/saxpy.kpack" \
  -DCMAKE_PREFIX_PATH="$scratch/kiln" -DCMAKE_CXX_COMPILER="$compiler"
"$cmake" --build built
built/embedded
built/examples/convolution | tee by_cmake
grep -q '^wgrad: ' by_cmake
built/examples/decoder_block
built/examples/graph_executor examples/softmax.kpack
built/examples/from_c

PKG_CONFIG_PATH=$(dirname "$(find "$scratch/kiln" -name kiln.pc)")
export PKG_CONFIG_PATH
library=$(pkg-config --variable=libdir kiln)
read -ra flags <<<"$(pkg-config --cflags --libs kiln)"
"$compiler" -std=c++20 examples/convolution.cpp "${flags[@]}" -o by_hand
LD_LIBRARY_PATH=$library${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} ./by_hand | diff - by_cmake

echo "Headers include only each other and the standard library, and only Kiln is exported:"
if grep -rhE '^#include' kiln/include | grep -vE '^#include ("kiln/|<[a-z_]+>|<std(int|def)\.h>)'; then exit 1; fi
if nm -DC --defined-only "$library/libkiln.so" | grep -v kiln; then exit 1; fi
echo yes

# A name may be added to exports.txt if a header declares it. None may go.
echo "The C++ functions that are exported are those on record:"
nm -DC --defined-only "$library/libkiln.so" | sed -nE 's/^\w+ T (kiln::[^[(]*).*/\1/p' |
  LC_ALL=C sort -u | diff exports.txt -
echo yes
