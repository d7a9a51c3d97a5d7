#pragma once

#include "device/core/fields.h"

// A convolution as the kernels see it. Compiled by the host and by NVRTC, so it uses no library.
#ifdef __CUDACC__
#define KILN_CONSTEXPR __device__ __forceinline__ constexpr
#else
#define KILN_CONSTEXPR constexpr
#endif

namespace kiln::device {

using i64 = long long;
using u32 = unsigned;
using u64 = unsigned long long;

constexpr int kSectorBytes = 32;
constexpr int kLineBytes = 128;  // also one word of each bank

template <class T>
KILN_CONSTEXPR T ceil_div(T value, T unit) {
  return (value + unit - 1) / unit;
}
template <class T>
KILN_CONSTEXPR T round_up(T value, T unit) {
  return ceil_div(value, unit) * unit;
}
template <class T>
KILN_CONSTEXPR T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
KILN_CONSTEXPR T larger(T a, T b) {
  return a < b ? b : a;
}

// Spatial axes run innermost first (W, H, D), as TMA's do. Those past the rank have size 1.
constexpr int kAxes = 3;

// A size or stride of the activations. In a kernel's config it is either a constant, which folds
// into the code, or kRuntime, which sends the kernel to its params. See resolve().
using Extent = i64;
constexpr Extent kRuntime = -1;

// In elements. The outer axis is the batch, or a filter's output channel.
struct Strides {
  Extent outer = 0;
  Extent channel = 0;
  Extent spatial[kAxes] = {};
  KILN_FIELDS(outer, channel, spatial);
};

struct Extents {
  Extent batch = 1;
  Extent x[kAxes] = {1, 1, 1};
  Extent y[kAxes] = {1, 1, 1};
  Strides x_strides;
  Strides y_strides;
  Strides z_strides;  // the residual's, or else the output's own
  KILN_FIELDS(batch, x, y, x_strides, y_strides, z_strides);
};

struct Axis {
  int filter = 1;
  int stride = 1;
  int pad = 0;  // the low side; the high side shows in the size of y
  int dilation = 1;
  int upsample = 1;
  KILN_FIELDS(filter, stride, pad, dilation, upsample);
};

enum class Padding { kZeros, kReflect, kReplicate, kCircular };

enum class Pass { kForward, kBackwardData, kBackwardFilter, kBackwardBias };

struct Shape {
  Pass pass = Pass::kForward;
  int rank = 2;
  int groups = 1;
  int c = 1;  // channels of x in each group
  int k = 1;  // channels of y in each group
  Axis axes[kAxes];
  bool flip = false;
  Padding padding = Padding::kZeros;
  Strides w_strides;
  Extents extents;
  KILN_FIELDS(pass, rank, groups, c, k, axes, flip, padding, w_strides, extents);

  // Whether the filter meets some pixel of x in more than one place.
  [[nodiscard]] KILN_CONSTEXPR bool resamples() const {
    return padding != Padding::kZeros || axes[0].upsample > 1 || axes[1].upsample > 1 ||
           axes[2].upsample > 1;
  }

  [[nodiscard]] KILN_CONSTEXPR i64 taps() const {
    return i64{axes[0].filter} * axes[1].filter * axes[2].filter;
  }
  [[nodiscard]] KILN_CONSTEXPR i64 y_pixels() const {
    return extents.batch * extents.y[0] * extents.y[1] * extents.y[2];
  }

  // The forward pass and the data gradient are one operation, called fprop here, from a source
  // (x or dy) to a destination (y or dx). The filter gradient goes from x to dw.
  [[nodiscard]] KILN_CONSTEXPR bool transposed() const { return pass == Pass::kBackwardData; }
  [[nodiscard]] KILN_CONSTEXPR int source_channels() const { return transposed() ? k : c; }
  [[nodiscard]] KILN_CONSTEXPR int dest_channels() const { return transposed() ? c : k; }
  [[nodiscard]] KILN_CONSTEXPR i64 source_size(int axis) const {
    return transposed() ? extents.y[axis] : extents.x[axis];
  }
  [[nodiscard]] KILN_CONSTEXPR i64 dest_size(int axis) const {
    return transposed() ? extents.x[axis] : extents.y[axis];
  }
  [[nodiscard]] KILN_CONSTEXPR Strides source_strides() const {
    if (transposed()) return extents.y_strides;
    return extents.x_strides;
  }
  [[nodiscard]] KILN_CONSTEXPR Strides dest_strides() const {
    if (pass == Pass::kBackwardFilter) return w_strides;
    if (transposed()) return extents.x_strides;
    return extents.y_strides;
  }
  [[nodiscard]] KILN_CONSTEXPR i64 w_source_stride() const {
    return transposed() ? w_strides.outer : w_strides.channel;
  }
  [[nodiscard]] KILN_CONSTEXPR i64 w_dest_stride() const {
    return transposed() ? w_strides.channel : w_strides.outer;
  }
};

}  // namespace kiln::device
