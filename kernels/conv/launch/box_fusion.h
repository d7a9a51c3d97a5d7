#pragma once

#include "conv/launch/moment_slots.h"
#include "device/store/box_moments.h"

// The host's half of device/load/box_prologue.cuh and device/store/box_moments.cuh.
namespace kiln::conv {

// What a part takes for each box or tile, summed over a CTA's warps.
struct FusionWork {
  double instructions = 0;
  double wavefronts = 0;  // of shared memory and the L1

  FusionWork operator+(const FusionWork& other) const {
    return {instructions + other.instructions, wavefronts + other.wavefronts};
  }
  FusionWork operator*(double share) const { return {share * instructions, share * wavefronts}; }
};

// Each is nothing if the request lacks the part.
FusionWork prologue_work(const Request& request, const device::Box& box, int threads);
int prologue_registers(const Request& request, const device::Box& box);
FusionWork moments_work(const Request& request, const device::MomentsTable& table, i64 outputs);

// Of a kernel whose CTAs take every `stride`th of `count` tiles.
MomentSlots box_slots(const Request& request, const device::Index& count, i64 stride);

}  // namespace kiln::conv
