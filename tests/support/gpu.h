#pragma once

#include <gtest/gtest.h>

#include "kiln/device.h"

// The first line of a GPU test, or of its fixture's SetUp.
#define KILN_REQUIRE_GPU() \
  if (kiln::device_count() == 0) GTEST_SKIP() << "no GPU"

// For tests of TMA, clusters, wgmma and dependent launch.
#define KILN_REQUIRE_HOPPER() \
  KILN_REQUIRE_GPU();         \
  if (kiln::DeviceInfo::query(0).arch.major != 9) GTEST_SKIP() << "the GPU is not a Hopper"
