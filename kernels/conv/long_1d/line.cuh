#pragma once

#include "device/core/extent.cuh"
#include "device/core/ptx.cuh"
#include "device/store/epilogue.cuh"

namespace kiln::device {

// One output channel of a 1-D depthwise gather at stride 1, as a plain correlation:
// out[i] = sum over t of source(i + t) * tap(t).
template <class Layer>
class Line {
 public:
  KILN_INLINE Line(const Params& params, const Shape& shape, int image, int channel)
      : epilogue_(params), shape_(shape), channel_(channel) {
    const Strides from = shape.source_strides(), out = shape.dest_strides(),
                  z = shape.extents.z_strides;
    source_ = static_cast<const float*>(shape.transposed() ? params.y : params.x) +
              image * from.outer + channel / shape.dest_channels() * from.channel;
    filter_ = static_cast<const float*>(params.w) +
              channel / shape.dest_channels() * shape.k * shape.w_strides.outer +
              channel % shape.dest_channels() * shape.w_dest_stride();
    origin_ = {image * out.outer + channel * out.channel, image * z.outer + channel * z.channel,
               true};
  }

  KILN_INLINE float source(i64 index) const {
    const i64 at = index - lead();
    return static_cast<u64>(at) < static_cast<u64>(shape_.source_size(0)) ? source_[at * step()]
                                                                          : 0.0F;
  }
  // The same for kCount indices that are kSpacing apart. Away from the ends they need no checks.
  // Those with no bit in `wanted` read as zeros.
  template <int kSpacing, int kCount, class Put>
  KILN_INLINE void read_sources(i64 first, Put put, u32 wanted = ~0U) const {
    const i64 at = first - lead();
    if (wanted == ~0U && at >= 0 && at + (kCount - 1) * kSpacing < shape_.source_size(0)) {
      const float* from = source_ + at * step();
#pragma unroll
      for (int i = 0; i < kCount; ++i) put(i, from[i * kSpacing * step()]);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        put(i, (wanted >> i & 1) != 0 ? source(first + i * kSpacing) : 0.0F);
    }
  }

  KILN_INLINE float tap(int index) const {
    const int stored =
        shape_.flip != shape_.transposed() ? shape_.axes[0].filter - 1 - index : index;
    return filter_[stored * shape_.w_strides.spatial[0]];
  }

  // One output's sum, term by term. Short partial sums keep it accurate however long the filter.
  KILN_INLINE float sum(i64 index) const {
    constexpr int kPart = 16;
    const i64 at = index - lead();
    const int end = smaller<i64>(shape_.axes[0].filter, larger<i64>(shape_.source_size(0) - at, 0));
    double total = 0;
#pragma unroll 1
    for (int first = larger<i64>(-at, 0); first < end && total == total; first += kPart) {
      float part = 0;
#pragma unroll
      for (int t = first; t < first + kPart; ++t) {
        const int taken = smaller(t, end - 1);  // so that all loads can start at once
        const float term = source_[(at + taken) * step()] * tap(taken);
        part += t < end ? term : 0;
      }
      total += part;
    }
    return static_cast<float>(total);
  }

  // How many of `count` outputs from `first` on exist.
  KILN_INLINE int outputs_from(i64 first, int count) const {
    return larger<i64>(0, smaller<i64>(count, shape_.dest_size(0) - first));
  }
  KILN_INLINE auto terms() const { return epilogue_.terms(channel_); }
  // Of a value that terms() has been applied to.
  KILN_INLINE void store(i64 index, float value) const {
    const Location along{index * shape_.dest_strides().spatial[0],
                         index * shape_.extents.z_strides.spatial[0], true};
    epilogue_.finish(Vector<float, 1>{value}, origin_ + along);
  }

 private:
  // Zeros before the source's first element. The data gradient's padding mirrors the forward one.
  KILN_INLINE int lead() const {
    const Axis axis = shape_.axes[0];
    return shape_.transposed() ? axis.filter - 1 - axis.pad : axis.pad;
  }
  KILN_INLINE i64 step() const { return shape_.source_strides().spatial[0]; }

  Epilogue<Layer> epilogue_;
  const Shape& shape_;
  int channel_;
  const float* source_;
  const float* filter_;
  Location origin_;
};

}  // namespace kiln::device
