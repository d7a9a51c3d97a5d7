#pragma once

#include "device/core/extent.cuh"
#include "device/core/params.h"
#include "device/core/ptx.cuh"
#include "device/pipeline/elementwise.h"

namespace kiln::device::elementwise {

// A thread's part of the Layer's destination. Each image is cut into Params::slices.
template <class Layer>
struct Share {
  static constexpr Mapping kMapping = Layer::kConfig;
  static constexpr int kChannels = Layer::kShape.dest_channels();
  static constexpr int kStep = kMapping.step();

  int row;  // of the block's threads, counted across pixels
  int channel;
  int image;
  int slice;
  int first;  // the thread's first pixel
  int end;    // of the slice; none if the thread has no channel

  KILN_INLINE Share(const Params& params, const Shape& shape) {
    constexpr u32 kBlocks = kMapping.channel_blocks(kChannels);
    constexpr u32 kWidth = kMapping.width, kHeight = kMapping.height;
    constexpr int kOwnChannels = kMapping.own_channels(), kOwnPixels = kMapping.own_pixels();
    const int column = kMapping.along_channels ? threadIdx.x % kWidth : threadIdx.x / kHeight;
    row = kMapping.along_channels ? threadIdx.x / kWidth : threadIdx.x % kHeight;
    channel = (blockIdx.x % kBlocks * kWidth + column) * kOwnChannels;
    slice = blockIdx.x / kBlocks % params.slices;
    image = blockIdx.x / kBlocks / params.slices;
    const int pixels = shape.dest_size(0) * shape.dest_size(1) * shape.dest_size(2);
    const Range steps = Range{0, ceil_div(pixels, +kStep)}.part(slice, params.slices);
    first = steps.begin * kStep + row * kOwnPixels;
    end = channel < kChannels ? smaller(steps.end * kStep, pixels) : 0;
  }

  // In a flat tensor, W runs on through the image.
  KILN_INLINE Point<int> point(const Shape& shape, int pixel) const {
    if constexpr (kMapping.flat) return {image, {pixel, 0, 0}};
    Point<int> point = unflatten(pixel, shape.dest_size(0), shape.dest_size(1), shape.dest_size(2));
    point.outer = image;
    return point;
  }

  KILN_INLINE i64 offset(const Point<int>& point, const Strides& strides) const {
    return point.offset(strides) + channel * strides.channel;
  }

  // Calls use(pixel, load(pixel)) for each of the thread's vectors, with several loads in flight.
  template <class Load, class Use>
  KILN_INLINE void for_each(Load load, Use use) const {
#pragma unroll 1
    for (int pixel = first; pixel < end; pixel += kBatch * kStep) {
      decltype(load(0)) batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (pixel + i * kStep < end) batch[i] = load(pixel + i * kStep);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (pixel + i * kStep < end) use(pixel + i * kStep, batch[i]);
      }
    }
  }

  // Merges each channel's parts in a tree over the block's rows of threads, and writes the result
  // to the slice's slot. Every thread must call it.
  template <class Part, int kOwn, class Merge>
  KILN_INLINE void leave_in_slot(const Params& params, Part (&own)[kOwn], Merge merge) const {
    constexpr int kThreads = kMapping.threads();
    constexpr int kRowPitch = kMapping.along_channels ? kMapping.width : 1;
    __shared__ Vector<char, sizeof(Part)> room[kOwn][kThreads];
    const auto parts = reinterpret_cast<Part(*)[kThreads]>(room);
#pragma unroll 1
    for (int live = kMapping.height; live > 1; live = ceil_div(live, 2)) {
      const int half = ceil_div(live, 2);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (row >= half && row < live) parts[i][threadIdx.x] = own[i];
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (row + half < live) own[i] = merge(own[i], parts[i][threadIdx.x + half * kRowPitch]);
      }
    }
    if (row != 0 || channel >= kChannels) return;
    const i64 slot = i64{image} * params.slices + slice;
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      static_cast<Part*>(params.moments)[slot * kChannels + channel + i] = own[i];
  }
};

}  // namespace kiln::device::elementwise
