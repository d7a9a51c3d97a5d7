#pragma once

#include "device/core/ptx.cuh"

// Hopper's barriers, and the ring of buffers built from them. Addresses are shared-memory ones.
namespace kiln::device::hopper {

// True in exactly one lane of the warp.
KILN_INLINE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;}"
               : "=r"(elected));
  return elected != 0;
}

// The same place in another CTA of the cluster.
KILN_INLINE u32 in_cta(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Orders no memory but what publish_barriers() released.
KILN_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\nbarrier.cluster.wait.aligned;" ::
                   : "memory");
}

KILN_INLINE void sync_named(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
KILN_INLINE void arrive_named(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Makes initialised barriers visible to TMA and to the cluster.
KILN_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Lets wgmma read what ordinary stores put in shared memory. It may stand on either side of the
// barrier between the two.
KILN_INLINE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Barrier {
  u32 address;

  KILN_INLINE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals)
                 : "memory");
  }
  KILN_INLINE void arrive() const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
  }
  // One arrival, which publishes the stores of all the warp's lanes.
  KILN_INLINE void arrive_as_warp() const {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }
  // Once the thread's cp.async copies have landed.
  KILN_INLINE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
  KILN_INLINE void arrive_in(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_cta(address, rank))
                 : "memory");
  }
  KILN_INLINE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes)
                 : "memory");
  }
  KILN_INLINE void wait(u32 parity) const {
    asm volatile(
        "{.reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
  // For data that other CTAs stored.
  KILN_INLINE void wait_for_cluster(u32 parity) const {
    asm volatile(
        "{.reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;}" ::"r"(address),
        "r"(parity)
        : "memory");
  }
};

// Buffers that a producer fills and consumers drain, in order. Each thread has its own cursor.
// With kCtas = 2 both CTAs write into each buffer, so it is free only when both have read theirs.
// With kKept every lap holds the same data, so it is filled once and never released.
// With kTransformers, that many warps change each full buffer before the consumers get it.
template <int kStages, int kStageBytes, int kCtas = 1, bool kKept = false, int kTransformers = 0>
class Ring {
 public:
  static constexpr int kBarrierBytes = (kTransformers > 0 ? 24 : 16) * kStages;

  KILN_INLINE Ring(u32 buffers, u32 barriers) : buffers_(buffers), barriers_(barriers) {}

  KILN_INLINE void init(int consumer_warps, int producers = 1) const {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      Barrier{barriers_ + 16 * stage}.init(producers);
      Barrier{barriers_ + 16 * stage + 8}.init(consumer_warps * kCtas);
      if constexpr (kTransformers > 0) transformed(stage).init(kTransformers);
    }
  }

  KILN_INLINE u32 buffer() const { return buffers_ + stage_ * kStageBytes; }
  KILN_INLINE Barrier full() const { return {barriers_ + 16 * stage_}; }
  KILN_INLINE Barrier empty() const { return {barriers_ + 16 * stage_ + 8}; }

  KILN_INLINE void advance() {
    if (++stage_ == kStages) {
      stage_ = 0;
      parity_ = kKept ? 1 : parity_ ^ 1;
    }
  }
  KILN_INLINE void skip(u32 steps) {
    stage_ += steps;
    parity_ ^= stage_ / kStages & 1;
    stage_ %= kStages;
  }

  // The producer's side. On the first lap the wait passes at once.
  KILN_INLINE bool is_filled() const { return kKept && parity_ == 1; }
  KILN_INLINE void wait_for_room() const { empty().wait(parity_ ^ 1); }
  KILN_INLINE void acquire(u32 bytes) const {
    wait_for_room();
    full().arrive_expecting(bytes);
  }
  // A CTA may not exit while the other can still signal it.
  KILN_INLINE void drain() {
    if constexpr (kCtas > 1) {
      for (int i = 0; i < kStages; ++i, advance()) wait_for_room();
    }
  }

  // The transformers' side.
  KILN_INLINE void wait_until_full() const { full().wait(parity_); }
  KILN_INLINE void hand_on() const {
    fence_proxy_async();
    transformed(stage_).arrive_as_warp();
  }

  // The consumers' side. Every warp releases, with what empty() gave at the time.
  KILN_INLINE void wait() const {
    (kTransformers > 0 ? transformed(stage_) : full()).wait(kKept ? 0 : parity_);
  }
  static KILN_INLINE void release(Barrier empty) {
    if constexpr (kKept) {
      return;
    } else if constexpr (kCtas == 1) {
      if (lane_index() == 0) empty.arrive();
    } else {
      if (lane_index() < kCtas) empty.arrive_in(lane_index());
    }
  }

 private:
  KILN_INLINE Barrier transformed(u32 stage) const {
    return {barriers_ + 16 * kStages + 8 * stage};
  }

  u32 buffers_;
  u32 barriers_;
  u32 stage_ = 0;
  u32 parity_ = 0;
};

}  // namespace kiln::device::hopper
