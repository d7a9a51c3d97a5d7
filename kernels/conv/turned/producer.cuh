#pragma once

#include "conv/turned/share.cuh"
#include "device/guarded.cuh"
#include "device/hopper/barrier.cuh"

namespace kiln::device::turned {

// Fills the streams. A thread takes one position and half of a stream's channels, which it loads an
// element at a time, so nothing need be aligned. Lanes are neighbours in a row of the image.
template <class Layer>
class Producer {
  using T = typename Layer::In;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kStreams = kConfig.streams(), kDyStreams = kConfig.dy_streams();
  static constexpr int kRingOffset = kConfig.ring_offset(), kRingRows = kConfig.ring_rows();
  static constexpr int kHalf = kBlockRows / 2;
  static constexpr int kInFlight = kStreams % 3 == 0 ? 3 : 2;
  static_assert(kStreams % kInFlight == 0);

  struct Batch {
    u32 elements[kHalf];
    bool valid;
  };

 public:
  KILN_INLINE Producer(const Params& params, const Shape& shape, const Share<Layer>& share)
      : params_(params), shape_(shape), share_(share), half_(warp_index() % 4 / 2) {}

  // The turns before the first stage fill only the halo of a shifted stream.
  template <class Ring>
  KILN_INLINE void run(Ring& ring, const Range& stages) const {
    Batch batches[kInFlight];
#pragma unroll
    for (int stream = 0; stream < kInFlight; ++stream)
      batches[stream] = fetch(stream, stages.begin - kConfig.lead, stages);
    int ring_row = row();
#pragma unroll 1
    for (int stage = stages.begin - kConfig.lead; stage < stages.end; ++stage) {
      ring.wait_for_room();
      char* chunks = shared_memory() + (ring.buffer() - shared_address(shared_memory()));
#pragma unroll
      for (int stream = 0; stream < kStreams; ++stream) {
        Batch& batch = batches[stream % kInFlight];
        if (kConfig.shifts && stream == kDyStreams) {
          put(batch, shared_memory() + kRingOffset, ring_row, ring_row < kConfig.mirror_rows);
        } else {
          put(batch, chunks + stream * kChunkBytes, row(), false);
        }
        if (stream == kStreams - 1 && stage >= stages.begin) {
          ring.full().arrive();
          ring.advance();
        }
        const int ahead = stream + kInFlight;
        batch = fetch(ahead % kStreams, smaller(stage + ahead / kStreams, stages.end - 1), stages);
      }
      ring_row += ring_row + kDepth < kRingRows ? kDepth : kDepth - kRingRows;
    }
  }

 private:
  static KILN_INLINE int row() { return threadIdx.x % kDepth; }

  KILN_INLINE Point<int> position(int index) const {
    return unflatten(index + row(), kConfig.pitch[0], kConfig.pitch[1], shape_.extents.y[2]);
  }

  KILN_INLINE Batch fetch(int stream, int stage, const Range& stages) const {
    const Extents& extents = shape_.extents;
    if (stream < kDyStreams) {
      return load<Layer::kShape.k>(params_.y, extents.y, extents.y_strides, share_.dy(stream),
                                   position(larger(stage, stages.begin) * kDepth));
    }
    const Block block = share_.x(stream - kDyStreams);
    Point<int> point =
        position((stage + kConfig.lead) * kDepth + (kConfig.shifts ? share_.start_of(0) : 0));
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      const Axis& window = shape_.axes[axis];
      const int tap = kConfig.shifts && axis < 2 ? 0 : block.tap.at[axis];
      point.at[axis] = point.at[axis] * window.stride - window.pad + tap * window.dilation;
    }
    return load<Layer::kShape.c>(params_.x, extents.x, extents.x_strides, block.channels, point);
  }

  // A position outside the tensor reads the nearest inside, whose line its neighbours need anyway.
  template <int kChannels>
  KILN_INLINE Batch load(const void* tensor, const Extent (&sizes)[kAxes], const Strides& strides,
                         const Channels& channels, Point<int> point) const {
    Batch batch;
    batch.valid = point.outer < shape_.extents.batch;
    point.outer = smaller<int>(point.outer, shape_.extents.batch - 1);
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      const int inside = larger(0, smaller<int>(point.at[axis], sizes[axis] - 1));
      batch.valid &= inside == point.at[axis];
      point.at[axis] = inside;
    }
    const T* from = static_cast<const T*>(tensor) + point.offset(strides) +
                    (share_.group() * kChannels + channels.first + half_ * kHalf) * strides.channel;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const bool exists = kHalf + i < kChannels || (half_ == 0 && i < kChannels);
      batch.elements[i] = load_words_if<2>(exists, from + i * strides.channel)[0];
    }
    return batch;
  }

  KILN_INLINE void put(const Batch& batch, char* rows, int at, bool mirrored) const {
    const u32 selector = batch.valid ? 0x5410 : 0x2222;  // an element's high bytes are zeros
#pragma unroll
    for (int i = 0; i < kHalf / 8; ++i) {
      Vector<u32, 4> words;
#pragma unroll
      for (int j = 0; j < 4; ++j)
        words[j] =
            __byte_perm(batch.elements[8 * i + 2 * j], batch.elements[8 * i + 2 * j + 1], selector);
      char* to = rows + at * kSwizzleBytes + ((half_ * kHalf / 8 + i) ^ row() % 8) * 16;
      *reinterpret_cast<Vector<u32, 4>*>(to) = words;
      if (mirrored) *reinterpret_cast<Vector<u32, 4>*>(to + kRingRows * kSwizzleBytes) = words;
    }
  }

  const Params& params_;
  const Shape& shape_;
  const Share<Layer>& share_;
  int half_;
};

}  // namespace kiln::device::turned
