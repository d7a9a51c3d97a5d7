#pragma once

#include "device/core/extent.cuh"
#include "device/core/sm90_barrier.cuh"

namespace kiln::device::tiled {

// Split-K within a cluster. Every CTA has left its partial sums at the same place in its shared
// memory, and gets the totals of its `own` vectors there. They are added in the order of the ranks.
template <int kCtas, int kThreads, class Sum>
KILN_INLINE void sum_over_cluster(Vector<Sum, 4>* sums, const Range& own) {
  const auto publish = [] {
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
  };
  publish();
  for (int i = own.begin + threadIdx.x; i < own.end; i += kThreads) {
    Vector<Sum, 4> parts[kCtas];
#pragma unroll
    for (int rank = 0; rank < kCtas; ++rank) {
      u32 part[4];
      asm volatile("ld.shared::cluster.v4.b32 {%0,%1,%2,%3}, [%4];"
                   : "=r"(part[0]), "=r"(part[1]), "=r"(part[2]), "=r"(part[3])
                   : "r"(hopper::in_cta(shared_address(sums + i), rank)));
      memcpy(&parts[rank], part, sizeof(part));
    }
#pragma unroll
    for (int j = 4; j < 4 * kCtas; ++j) parts[0][j % 4] += parts[j / 4][j % 4];
    sums[i] = parts[0];
  }
  publish();  // no CTA may exit while another reads its memory
}

}  // namespace kiln::device::tiled
