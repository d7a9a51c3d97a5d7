#!/usr/bin/env bash
# Builds everything and runs the tests. Arguments go to CMake, as in -DKILN_WERROR=ON.
set -euo pipefail
cd "$(dirname "$0")/.."
# shellcheck source=tools/setup.sh
source tools/setup.sh

require "g++=${CXX:-c++}"
require libgtest-dev=gtest/gtest.h libgmock-dev=gmock/gmock.h \
  libbenchmark-dev=benchmark/benchmark.h pkg-config=pkg-config
configure build -DKILN_BUILD_TESTS=ON "$@"
build build

say "Testing the host side"
ctest --test-dir build --output-on-failure --no-tests=error --progress --parallel "$(nproc)" -LE gpu
# One at a time, since each may fill the GPU. With no GPU, each reports that it was skipped.
say "Testing on the GPU"
ctest --test-dir build --output-on-failure --no-tests=error --progress -L gpu
