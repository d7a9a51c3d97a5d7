#pragma once

#include "conv/planar/reduction.cuh"
#include "device/planar/ragged.cuh"

namespace kiln::device::planar {

// A consumer thread's share of the products' first operand, for one tile.
template <class Layer>
class Operand {
  using T = typename Layer::In;
  using Offsets = typename Picker<T>::Offsets;
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kBlocks = kConfig.blocks, kRun = kConfig.run;
  // The planes that share a word of a fragment differ in their misalignment.
  static constexpr int kKinds = kConfig.patch.ragged ? Picker<T>::kPerWord : 1;

 public:
  template <class Lines>
  KILN_INLINE Operand(const Shape& shape, const Lines& lines, int warp) {
    constexpr Config config = kConfig;
    constexpr int kLastRun = config.tile.positions() - kRun;
    const int lane = opaque(lane_index());
    const int plane = config.folded ? 0 : Picker<T>::slot(lane, 0);
#pragma unroll
    for (int run = 0; run < 2 * kBlocks / kRun; ++run) {
      const u32 index = smaller(config.position(warp, lane, run * kRun), kLastRun);
#pragma unroll
      for (int kind = 0; kind < kKinds; ++kind) {
        int element = lines.corner(config.patch, index) + config.patch.offset(plane, 0, 0);
        if constexpr (config.patch.ragged) {
          element += RaggedLoader<Layer, kConfig.patch, kLoaders>::misalignment(
              shape, lines.row_start(index / config.tile.width, 0, 0), plane + kind);
        }
        runs_[run][kind] = element * config.element_bytes;
      }
    }
  }

  // One step of a stage, from the patch that starts `patch` bytes into shared memory.
  KILN_INLINE void read(Vector<u32, 4> (&fragments)[kBlocks], int patch, const Stage& stage,
                        int step) const {
    const Offsets slots = slots_of(stage, step);
    const auto at = [&](int row, int index) {
      return runs_[row / kRun][index % kKinds] +
             (patch + stage.shift + slots[index] + row % kRun * kConfig.element_bytes);
    };
#pragma unroll
    for (int block = 0; block < kBlocks; block += kConfig.reads_runs ? kRun / 2 : 1) {
      if constexpr (kConfig.reads_runs) {
        Picker<T>::template pick_run<kRun>(&fragments[block],
                                           [&](int index) { return at(2 * block, index); });
      } else {
        fragments[block] = Picker<T>::template pick<kConfig.folded>(
            [&](int row, int index) { return at(2 * block + row, index); });
      }
    }
  }

 private:
  static KILN_INLINE Offsets slots_of(const Stage& stage, int step) {
    constexpr Config config = kConfig;
    constexpr int kTableOffset = config.table_offset();
    Offsets slots;
    if constexpr (config.folded) {
      slots = Picker<T>::look_up(shared_memory() + kTableOffset + 4 * stage.slot, step);
    } else {
#pragma unroll
      for (int i = 0; i < Picker<T>::kOwnSlots; ++i) {
        slots[i] = config.patch.offset(step * Picker<T>::kSlots + Picker<T>::slot(0, i), 0, 0) *
                   config.element_bytes;
      }
    }
    return slots;
  }

  int runs_[2 * kBlocks / kRun][kKinds];  // in bytes; a run's pixels adjoin, as the stride is 1
};

}  // namespace kiln::device::planar
