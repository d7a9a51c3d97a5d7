#pragma once

#include "device/core/fusion.h"

// What every convolution kernel is given. Shared by host and device.
namespace kiln::device {

struct Scalars {
  double alpha = 1;
  double beta = 0;
  double gamma = 1;
  double coefficient = 0;
  double prologue_coefficient = 0;
  double norm_coefficient = 0;
  double epsilon = 0;
  double derivative_coefficient = 0;
  double output_scale = 1;
};

// A kernel with more to say puts this first in its own params.
struct Params {
  Scalars scalars;
  void* x = nullptr;
  void* w = nullptr;
  void* y = nullptr;
  void* out = nullptr;
  void* z = nullptr;
  void* bias = nullptr;
  void* scale = nullptr;
  void* source_scale = nullptr;
  void* filter_scale = nullptr;
  void* residual_scale = nullptr;
  void* output_scale = nullptr;
  void* amax = nullptr;
  void* a = nullptr;  // the prologue's
  void* b = nullptr;
  void* normalized = nullptr;  // the channel norm's; `out` if it is in place
  void* norm_weight = nullptr;
  void* norm_bias = nullptr;
  void* raw = nullptr;  // the derivative's
  void* activated = nullptr;
  void* raw_a = nullptr;
  void* raw_b = nullptr;
  void* raw_mean = nullptr;
  // Statistics leave a kernel as Moments, and a derivative's sums as GradientSums, in
  // [slots][channels]. If they are for each image, an image has `slots` of its own.
  void* moments = nullptr;
  i64 slots = 0;
  Extents extents;
  // A reduction cut into slices leaves each one's sums in `out`, this many elements apart.
  i64 slice_stride = 0;
  int slices = 1;
};

// A kernel's one argument: the params of each convolution that it runs.
template <class Each, int kCount>
struct Chain {
  Each links[kCount];

  [[nodiscard]] KILN_CONSTEXPR const Each& first() const { return links[0]; }
  [[nodiscard]] KILN_CONSTEXPR const Each& last() const { return links[kCount - 1]; }
};

}  // namespace kiln::device
