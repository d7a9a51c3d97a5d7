#pragma once

#include "conv/direct/config.h"
#include "device/core/pair.cuh"
#include "device/core/ptx.cuh"
#include "device/load/direct_sum.cuh"
#include "device/store/block_reduce.cuh"
#include "device/store/epilogue.cuh"

// The definition of each pass, an output at a time. It runs any valid problem with no workspace,
// and shares no index arithmetic with the other kernels' fast paths, so find() checks them against
// it.
namespace kiln::device::direct {

template <class Layer>
using Index = Choose<Layer::kConfig.wide, i64, int>;

template <class Int>
struct Element {
  Int channel;
  Point<Int> point;
};

template <class Layer, class Int>
KILN_INLINE Element<Int> locate(Int index, Int channels, i64 w, i64 h, i64 d) {
  if constexpr (Layer::kConfig.channels_fastest) {
    return {index % channels, unflatten<Int>(index / channels, w, h, d)};
  } else {
    Point<Int> point = unflatten(index, w, h, d);
    const Int channel = point.outer % channels;
    point.outer /= channels;
    return {channel, point};
  }
}

template <class Int>
KILN_INLINE Location location_of(const Shape& shape, Int channel, const Point<Int>& dest) {
  const Strides out = shape.dest_strides(), z = shape.extents.z_strides;
  return {dest.offset(out) + channel * out.channel, dest.offset(z) + channel * z.channel, true};
}

template <class Layer, class Int>
KILN_INLINE auto output_sum(const Params& params, const Shape& shape, Int channel,
                            const Point<Int>& dest) {
  if constexpr (Layer::kShape.transposed() && Layer::kShape.resamples()) {
    Accumulator<typename Layer::In> sum = 0;
    for_each_place(shape, dest, [&](const Point<Int>& place) {
      sum += fprop_sum<Layer>(params, shape, channel, place);
    });
    return sum;
  } else {
    return fprop_sum<Layer>(params, shape, channel, dest);
  }
}

template <class Layer>
KILN_INLINE void fprop(const Params& params, const Shape& shape, Index<Layer> index, bool exists) {
  if (!exists) return;
  const auto [channel, dest] =
      locate<Layer, Index<Layer>>(index, shape.groups * shape.dest_channels(), shape.dest_size(0),
                                  shape.dest_size(1), shape.dest_size(2));
  Epilogue<Layer>(params).store(output_sum<Layer>(params, shape, channel, dest), channel,
                                location_of(shape, channel, dest));
}

// One element of the tensor between a pair.
template <class Layer, class Int>
KILN_INLINE auto middle_value(const Params& params, const Shape& shape, Int channel,
                              const Point<Int>& pixel) {
  const Epilogue<Layer> epilogue(params);
  auto value = epilogue.terms(channel)(fprop_sum<Layer>(params, shape, channel, pixel));
  if (Layer::kEpilogue.residual && epilogue.reads_z())
    value = epilogue.add_z(value, widen(epilogue.z()[location_of(shape, channel, pixel).z]));
  return widen(narrow<typename Layer::Out>(epilogue.activate(value)));
}

// A block makes up to `width` channels of one pixel of a pair's output. With nowhere to keep the
// middle tensor, it works out what it needs of that afresh, `width` channels at a time.
template <class Layer>
KILN_INLINE void pair(const Chain<Params, 2>& params, const Shape& first, const Shape& last,
                      i64 job) {
  using Last = typename Layer::Last;
  using In = typename Layer::In;
  using Int = Index<Layer>;
  constexpr int kWidth = Layer::kConfig.width;
  __shared__ Accumulator<In> middle[kWidth];
  const int channels = last.groups * last.k, middle_channels = last.groups * last.c;
  const Int channel = job % ceil_div(channels, kWidth) * kWidth + threadIdx.x;
  const Point<Int> dest = y_pixel<Int>(last, job / ceil_div(channels, kWidth));
  const Int begin = channel / last.k * last.c;
  const Int end = channel < channels ? begin + last.c : 0;

  Accumulator<In> sum = 0;
  for (Int t = 0; t < last.taps(); ++t) {
    const Point<Int> tap = filter_tap(last, t);
    Point<Int> from;
    if (!find_source<Last>(last, dest, tap, from)) continue;
    const In* weights = static_cast<const In*>(params.last().w) + channel * last.w_strides.outer +
                        tap.offset(last.w_strides);
    for (Int part = 0; part < middle_channels; part += kWidth) {
      __syncthreads();
      if (part + threadIdx.x < middle_channels)
        middle[threadIdx.x] =
            middle_value<Layer, Int>(params.first(), first, part + threadIdx.x, from);
      __syncthreads();
      for (Int c = larger(begin, part); c < smaller(end, part + kWidth); ++c) {
        sum += middle[c - part] * widen(weights[(c - begin) * last.w_strides.channel]);
      }
    }
  }
  const Epilogue<Last> epilogue(params.last());
  if (channel < channels) epilogue.store(sum, channel, location_of(last, channel, dest));
}

// The threads of a column of the block share an output, and each takes every `height`th pixel.
template <class Layer>
KILN_INLINE void wgrad(const Params& params, const Shape& shape, Index<Layer> index, bool exists) {
  using Int = Index<Layer>;
  // Channels of x fastest, then those of dy, so that a depthwise filter's reads coalesce too.
  const Int c = index % shape.c;
  Point<Int> tap = filter_tap<Int>(shape, index / shape.c / (shape.groups * shape.k));
  tap.outer = index / shape.c % (shape.groups * shape.k);

  WgradSum<Layer, Int> part(params, shape, tap, c);
#pragma unroll 4
  for (Int pixel = threadIdx.y; pixel < (exists ? shape.y_pixels() : 0);
       pixel += Layer::kConfig.height) {
    part.add(y_pixel(shape, pixel));
  }
  const auto sum = reduce_over_y<Layer::kConfig.width, Layer::kConfig.height>(
      Vector<Accumulator<typename Layer::In>, 1>{part.value()});
  const i64 offset = tap.offset(shape.w_strides) + c * shape.w_strides.channel;
  if (exists && threadIdx.y == 0) Epilogue<Layer>(params).store(sum[0], 0, {offset, offset});
  __syncthreads();  // the next round reuses reduce_over_y's memory
}

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.width* Layer::kConfig.height, 1)
    kernel(const __grid_constant__ ParamsOf<Layer, Params> params) {
  constexpr i64 kWidth = Layer::kConfig.width;
  const Shape shape = resolve<Layer>(params.first().extents);
  const Shape last = resolve<typename Layer::Last>(params.last().extents);
  follow_previous_kernel();
#pragma unroll 1
  for (i64 job = blockIdx.x; job < count_jobs(last, kWidth, kIsPair<Layer>); job += gridDim.x) {
    const i64 index = job * kWidth + threadIdx.x;
    if constexpr (kIsPair<Layer>) {
      pair<Layer>(params, shape, last, job);
    } else if constexpr (Layer::kShape.pass == Pass::kBackwardFilter) {
      wgrad<Layer>(params.first(), shape, index, index < count_outputs(shape));
    } else {
      fprop<Layer>(params.first(), shape, index, index < count_outputs(shape));
    }
  }
}

}  // namespace kiln::device::direct
