#pragma once

#include "device/core/shape.h"

// An f32 value is exactly the sum of three bf16 parts. Shared by host and device.
namespace kiln::device {

constexpr int kParts = 3;

// In a filter gradient's inputs, a group of a pixel has all channels of each part in turn, the
// largest part first. Each starts on 16 bytes.
KILN_CONSTEXPR int part_pitch(int channels) { return round_up(channels, 8); }

}  // namespace kiln::device
