#pragma once

#include <algorithm>

#include "conv/grouped/config.h"
#include "conv/launch/algorithm.h"
#include "conv/launch/box_fusion.h"

// The host's half of what the narrow kernels have in common: tiles, resources and cost.
namespace kiln::conv::narrow {

using device::Access;
using device::grouped::CtaConfig;
using device::grouped::kDepthBytes;
using device::grouped::Patch;
using device::grouped::Tile;

// The most of a pixel that a patch holds. Longer runs of memory are read no faster.
inline constexpr int kMostSlotBytes = 256;
inline constexpr int kMostWarps = 8;
inline constexpr int kMostResident = 3;

std::vector<Variant> fprop_variants(const Request& request);
std::vector<Variant> wgrad_variants(const Request& request);

// How many groups go into a bundle, given a group's channels in each tensor that is loaded. An
// MMA takes `least_bytes` of a pixel.
int groups_to_pack(const Request& request, std::initializer_list<int> channels, int least_bytes);
// Whether any activations that the pass reads are other than channels-last.
bool reads_rows(const Request& request);
// The most pixels, up to `most`, in which all rows of x, or of y, can be taken.
int tensor_row_vector(const Request& request, bool of_x, int most);
// How x, or y, is loaded. Along the channels, that is in the widest vectors or in none.
Access access_to(const Request& request, bool of_x, int packed);

// For each count of warps and of rows up to `most_rows`, the tile that covers the layer best.
std::vector<Tile> tiles_for(const Request& request, int roles, int most_rows);

// What a thread needs while it loads rows, beside its accumulators.
inline constexpr int kRowRegisters = device::kBatchRegisters + 8;

// What a CTA holds.
struct Footprint {
  int warps = 0;
  int registers = 0;  // of each thread
  i64 stage_bytes = 0;
  i64 kept_bytes = 0;   // beside the stages
  i64 final_bytes = 0;  // in their place, at the end

  [[nodiscard]] i64 shared_bytes(int stages) const {
    return std::max(kept_bytes + stages * stage_bytes, final_bytes);
  }
};

// Gives `cta` the stages that its residency leaves room for, if it leaves any. A CTA is to take
// `steps` steps.
bool fit(CtaConfig& cta, const Request& request, const Footprint& footprint, i64 steps);

// How many CTAs share the tiles of each slab, so that all fill the GPU once.
int ctas_per_slab(const Request& request, const CtaConfig& cta, int slabs);

Geometry geometry_of(const Request& request, const CtaConfig& cta, const Footprint& footprint,
                     i64 ctas);

// What it takes a CTA to load its patches for one step.
struct Loads {
  double bytes = 0;         // from the L2, and more if they come in a slow way
  double waits = 0;         // for loads that pass through registers
  bool by_element = false;  // channels of a pixel come one at a time

  Loads operator+(const Loads& other) const {
    return {bytes + other.bytes, waits + other.waits, by_element || other.by_element};
  }
  Loads operator*(double share) const { return {share * bytes, share * waits, by_element}; }
};

// What a kernel has to do.
struct Work {
  int warps = 0;
  i64 ctas = 0;
  i64 steps = 0;  // of the busiest CTA
  // Of a warp, in each step.
  double mmas = 0;
  double matrix_loads = 0;
  double store_clocks = 0;  // of the load and store unit
  double barriers = 1;
  // Of a CTA.
  Loads loads;
  FusionWork fused;  // the prologue, the activation and the statistics, in each step
  double once_bytes = 0;
  // From scatter_of().
  double read_scatter = 0;
  double write_scatter = 0;
  bool splits_sectors = false;  // the output's rows are stored in runs of less than one
};

Loads loads_of(const Request& request, const Patch& patch, const Access& access, int warps);
// The L2's requests for each line of a tensor, past the first, if it is taken `run_bytes` at a
// time. Each group has `channels`.
double scatter_of(const Request& request, int run_bytes, int channels);
// The same for a channels-first tensor, of whose rows a tile takes `pixels` at a time.
double row_scatter_of(const Request& request, const Tile& tile, int pixels);
Cost estimate(const Request& request, const CtaConfig& cta, const Work& work);

// The end of a candidate's name.
std::string name_of(const CtaConfig& cta);

}  // namespace kiln::conv::narrow
