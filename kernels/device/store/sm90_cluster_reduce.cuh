#pragma once

#include "device/core/sm90_barrier.cuh"
#include "device/mma/sm90_wgmma.cuh"

namespace kiln::device::hopper {

// Split-K inside a cluster. Each CTA owns a share of the tile's columns, and the others push their
// partial sums for it straight into its shared memory, thread to like thread. The owner adds them
// in rank order, so the result is the same on every run and needs no workspace.
template <Tiling kTilingValue>
class ClusterReduce {
  static constexpr Tiling kTiling = kTilingValue;
  static constexpr int kUnits = kTiling.columns / 8;  // a unit is four accumulators a thread
  static constexpr int kOwnUnits = kTiling.own_columns() / 8;
  static constexpr int kUnitBytes = kWarpgroup * 16;
  static constexpr int kRankBytes = kTiling.inbox_bytes() / kTiling.split;

 public:
  KILN_INLINE ClusterReduce(Barrier arrived, int rank) : arrived_(arrived), rank_(rank) {}

  KILN_INLINE void init() const {
    const int units = larger(0, smaller(+kOwnUnits, kUnits - rank_ * kOwnUnits));
    arrived_.init(1);
    arrived_.arrive_expecting(units * kTiling.tile_blocks() * (kTiling.split - 1) * kUnitBytes);
  }

  // Columns past the tile's last come back as garbage.
  template <class Sum>
  KILN_INLINE void operator()(const Accumulators<kTiling.blocks, kTiling.columns, Sum>& partial,
                              Accumulators<kTiling.blocks, kTiling.own_columns(), Sum>& total,
                              int consumer) const {
    char* mine = shared_memory() + consumer * kTiling.blocks * kOwnUnits * kUnitBytes +
                 threadIdx.x % kWarpgroup * 16;
    sync_cluster();  // every CTA is done with the operands that the inbox overwrites
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int owner = unit / kOwnUnits;

#pragma unroll
      for (int block = 0; block < kTiling.blocks; ++block) {
        char* slot =
            mine + rank_ * kRankBytes + (block * kOwnUnits + unit % kOwnUnits) * kUnitBytes;
        const Sum* values = &partial[block][4 * unit];
        // The network between SMs is slow, so a CTA's own share stays off it.
        if (owner == rank_) {
          *reinterpret_cast<Vector<Sum, 4>*>(slot) = {values[0], values[1], values[2], values[3]};
        } else {
          push(in_cta(shared_address(slot), owner), values, in_cta(arrived_.address, owner));
        }
      }
    }
    arrived_.wait_for_cluster(0);
#pragma unroll
    for (int i = 0; i < kTiling.blocks * kOwnUnits; ++i) {
      Sum* sum = &total[i / kOwnUnits][i % kOwnUnits * 4];
#pragma unroll
      for (int rank = 0; rank < kTiling.split; ++rank) {
        const auto part =
            *reinterpret_cast<const Vector<Sum, 4>*>(mine + rank * kRankBytes + i * kUnitBytes);
#pragma unroll
        for (int j = 0; j < 4; ++j) sum[j] = rank == 0 ? part[j] : sum[j] + part[j];
      }
    }
  }

 private:
  template <class Sum>
  static KILN_INLINE void push(u32 to, const Sum* values, u32 barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2,%3,%4,%5}, "
        "[%1];" ::"r"(to),
        "r"(barrier), "r"(bits_of(values[0])), "r"(bits_of(values[1])), "r"(bits_of(values[2])),
        "r"(bits_of(values[3]))
        : "memory");
  }

  Barrier arrived_;
  int rank_;
};

}  // namespace kiln::device::hopper
