#pragma once

#include <optional>
#include <string>
#include <vector>

#include "conv/launch/moment_slots.h"
#include "device/core/sm90_tiling.h"

// The host's half of device/pipeline/sm90_tma_gemm.cuh: which tilings exist, what fits, and the
// launch.
namespace kiln::conv::hopper {

using device::hopper::Multicast;
using device::hopper::TileCounts;
using device::hopper::Tiling;

// Whether it takes only a few instructions.
bool is_short(device::Activation activation, std::string_view expression);

// What rules out every Hopper kernel, or nothing.
std::string refusal(const Request& request);
// The same for those that take each plane of a 1x1 layer as a row of a matrix.
std::string pointwise_refusal(const Request& request);

// Every arrangement of consumers, cluster and residency that suits `row_blocks` blocks of 64 rows.
// Columns, stages and staging are left to the caller.
std::vector<Tiling> arrangements(const Request& request, int row_blocks, int producers);

// How many chunks of channels the tensor cores may sum by themselves. Only fp8 has a limit.
int longest_run(const Request& request);
// Tiling::run for one of those arrangements, in an fprop whose steps are a chunk at `taps` taps.
int run_of(const Request& request, const Tiling& tiling, int taps);

// Makes two of each: its transformers fill up the producers' warpgroup, or that and another.
void add_transformers(std::vector<Tiling>& tilings, int registers);

// Whether the accumulators fit the registers, and a cluster has tiles and steps to share.
bool is_viable(const Tiling& tiling, const TileCounts& tiles, i64 steps);

// Of a fused pair's second filter, for each tile.
int second_steps(const Request& request, const Tiling& tiling);

// CTAs that run at once.
int capacity(const Tiling& tiling, const DeviceInfo& device);
// Tiles that the busiest CTA works through.
i64 rounds(const Tiling& tiling, const TileCounts& tiles, const DeviceInfo& device);

// Sets the epilogue's staging, and gives the ring as many stages as there is room and use for,
// beside `other_bytes` of the feed's. False if that is too few to keep the loads ahead.
bool fit(Tiling& tiling, const Request& request, int stage_bytes, int other_bytes,
         i64 steps_per_cta);

// The host's half of device::hopper::Slot.
MomentSlots slots_of(const Request& request, const Tiling& tiling, const TileCounts& tiles);
// Where the last convolution's device::Params lie among a step's.
inline std::size_t last_params(const Request& request) {
  return request.second ? sizeof(device::hopper::Params) : 0;
}

// "128x192/pingpong/share_rows" and the like.
std::string name_of(const Tiling& tiling);

struct Maps {
  const Operand& row_operand;
  TensorMapRecipe rows;
  const Operand& column_operand;
  TensorMapRecipe columns;
};

// `kernel` needs no preamble.
Step make_step(KernelTemplate kernel, const Request& request, const Tiling& tiling,
               const TileCounts& tiles, const Maps& maps, const device::Params& params);

}  // namespace kiln::conv::hopper
