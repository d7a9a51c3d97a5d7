#!/usr/bin/env bash
# Builds the kiln command and runs one ResNet-50 layer with it, from a cold and a warm cache.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=tools/setup.sh
source tools/setup.sh

# A first build leaves out the tests, so that it needs none of their packages.
if [[ -f build/CMakeCache.txt ]]; then configure build; else configure build -DKILN_BUILD_TESTS=OFF; fi
build build kiln_cli

# A cache of its own makes the first run a cold one every time.
KILN_CACHE_DIR=$(mktemp -d)
export KILN_CACHE_DIR
trap 'rm -rf "$KILN_CACHE_DIR"' EXIT

kiln=build/bin/kiln
layer=(conv --layout channels_last --dtype f16 --weight-shape 128x3x3x128
  --pad 1 --bias fill --activation relu --fill gaussian)

say "This machine"
$kiln info | grep -v '^KILN_'
if $kiln info | grep '^GPU  *0' >/dev/null; then
  layer+=(--input-shape 32x28x28x128)
  say "A 3x3 layer of ResNet-50 with bias and ReLU, from a cold cache"
  $kiln "${layer[@]}" --explain --verify
  say "The same in a new process, from the disk cache"
  $kiln "${layer[@]}" --verify --time
else
  layer+=(--input-shape 1x28x28x128)
  say "A 3x3 layer of ResNet-50 with bias and ReLU, compiled for an H100 from a cold cache"
  $kiln "${layer[@]}" --device cpu --target h100 --explain
  say "The same in a new process, from the disk cache"
  $kiln "${layer[@]}" --device cpu --target h100
  say "There is no GPU here, so nothing was launched: the kernel was compiled, and the CPU reference ran."
fi
