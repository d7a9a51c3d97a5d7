#pragma once

#include "device/core/sm90_barrier.cuh"
#include "device/mma/sm90_wgmma.cuh"

#ifndef __CUDA_ARCH_FEAT_SM90_ALL
#error "this plan was made for a Hopper GPU (sm_90a), and needs one"
#endif

// The frame of every warp-specialised kernel. It gives each warp its role and its registers, and
// waits for the previous kernel. A Feed does the work.
namespace kiln::device::hopper {

constexpr int kMostSharedBytes = 227 << 10;

// A CTA's warpgroups: first the consumers, which multiply and store, then one or two that load.
struct Roles {
  int consumers = 1;
  int producers = 1;
  // For each thread, after setmaxnreg. With zeros, all keep what they were launched with.
  int consumer_registers = 0;
  int producer_registers[2] = {};
  // If not zero, only one thread works in each of this many producer warps, as is enough for TMA.
  int elected_warps = 0;
  bool transforms = false;  // the warps after those call transform(), in one warpgroup or two
  bool multicasts = false;  // CTAs signal each other's barriers
  bool splits = false;      // consumers meet at a cluster barrier, which counts every thread
};

// All threads call set_up(), before a barrier. It overlaps the previous kernel, so it may not touch
// global memory. The other two get the warp's index within its role.
template <class F>
concept Feed = requires(F feed, int warp) {
  requires kSame<decltype(F::kRoles), const Roles>;
  requires F::kSharedBytes <= kMostSharedBytes;
  feed.set_up(warp);
  feed.template produce<0>(warp);  // for the first warpgroup of producers
  feed.consume(warp);
};

template <int kGroup, Feed F>
KILN_INLINE void run_producers(F& feed, int warp) {
  constexpr Roles kRoles = F::kRoles;
  constexpr int kFirst = 4 * kRoles.consumers;
  if constexpr (kRoles.consumer_registers != 0)
    release_registers<kRoles.producer_registers[kGroup]>();
  if (kRoles.elected_warps == 0 || (warp < kFirst + kRoles.elected_warps && elect_one())) {
    follow_previous_kernel();
    feed.template produce<kGroup>(warp - kFirst);
  } else if constexpr (kRoles.transforms) {
    if (warp >= kFirst + kRoles.elected_warps) {
      follow_previous_kernel();
      feed.transform(threadIdx.x - 32 * (kFirst + kRoles.elected_warps));
    }
  }
  if constexpr (kRoles.splits) {
    __syncwarp();
    sync_cluster();
  }
}

template <Feed F>
KILN_INLINE void run_pipeline(F&& feed) {
  constexpr Roles kRoles = F::kRoles;
  static_assert(kRoles.producers == 1 || kRoles.producers == 2);
  static_assert(kRoles.consumers * kRoles.consumer_registers + kRoles.producer_registers[0] +
                        kRoles.producer_registers[1] <=
                    512,
                "a quarter of an SM has 512 registers for each lane");
  const int warp = warp_index();
  feed.set_up(warp);
  __syncthreads();
  if constexpr (kRoles.multicasts) sync_cluster();

  if (warp >= 4 * kRoles.consumers) {
    if (kRoles.producers == 1 || warp < 4 * (kRoles.consumers + 1)) {
      run_producers<0>(feed, warp);
    } else if constexpr (kRoles.producers == 2) {
      run_producers<1>(feed, warp);
    }
  } else {
    if constexpr (kRoles.consumer_registers != 0) claim_registers<kRoles.consumer_registers>();
    follow_previous_kernel();
    feed.consume(warp);
  }
}

}  // namespace kiln::device::hopper
