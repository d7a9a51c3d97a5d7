#pragma once

#include "conv/gemm_nchw/sm90_wgrad_transpose/streams.cuh"
#include "device/core/predicated.cuh"
#include "device/core/sm90_barrier.cuh"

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
  static constexpr int kRound = kConfig.round();

  struct Batch {
    u32 elements[kHalf];
    bool valid;
  };

 public:
  KILN_INLINE Producer(const Streams<Layer>& streams)
      : streams_(streams), half_(warp_index() % 4 / 2) {}

  // ptxas tracks all these loads as one, so they go in rounds and not in a rolling window.
  template <class Ring>
  KILN_INLINE void run(Ring& ring) const {
    const Range stages = streams_.stages();
    int ring_row = row();
#pragma unroll 1
    for (int stage = stages.begin - kConfig.lead; stage < stages.end; ++stage) {
      char* chunks = shared_memory() + (ring.buffer() - shared_address(shared_memory()));
#pragma unroll
      for (int first = 0; first < kStreams; first += kRound) {
        const int count = smaller(+kRound, kStreams - first);
        Batch batches[kRound];
#pragma unroll
        for (int i = 0; i < count; ++i) batches[i] = fetch(first + i, stage);
        if (first == 0) ring.wait_for_room();
#pragma unroll
        for (int i = 0; i < count; ++i) {
          if (kConfig.shifts && first + i == kDyStreams) {
            put(batches[i], shared_memory() + kRingOffset, ring_row,
                ring_row < kConfig.mirror_rows);
          } else {
            put(batches[i], chunks + (first + i) * kChunkBytes, row(), false);
          }
        }
      }
      if (stage >= stages.begin) {
        ring.full().arrive_as_warp();
        ring.advance();
      }
      ring_row += ring_row + kDepth < kRingRows ? kDepth : kDepth - kRingRows;
    }
  }

 private:
  static KILN_INLINE int row() { return threadIdx.x % kDepth; }

  KILN_INLINE Batch fetch(int stream, int stage) const {
    const auto [first, stride, channels, valid] = streams_.row(stream, stage, row());
    const T* from = first + half_ * kHalf * stride;
    Batch batch;
    batch.valid = valid;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      const bool exists = kHalf + i < channels || (half_ == 0 && i < channels);
      batch.elements[i] = load_words_if<2>(exists, from + i * stride)[0];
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

  const Streams<Layer>& streams_;
  int half_;
};

}  // namespace kiln::device::turned
