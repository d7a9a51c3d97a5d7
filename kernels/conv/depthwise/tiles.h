#pragma once

#include <string>
#include <vector>

#include "conv/cost/model.h"
#include "conv/depthwise/boxes.h"
#include "conv/launch/step.h"

// The host's half of conv/depthwise/tiles.cuh.
namespace kiln::conv::depthwise {

// Why the request isn't a depthwise convolution that tiles can index, or nothing.
std::string refusal(const Request& request);

// The sizes that cut `count` into nearly equal parts, about a doubling apart, up to `most`.
std::vector<int> even_parts(i64 count, int most);
// The same along every dimension. Several images share a part only if it covers their planes.
std::vector<Index> cut_evenly(const Index& count, const Index& most);

struct Schedule {
  Tiling tiling;
  int shared_bytes = 0;
  bool persistent = true;  // or else a CTA has one tile
  bool is_async = true;    // or else some loads pass through the L1 and registers

  // Sets how many CTAs share an SM, and says whether one fits, 31 bits count the tiles, and the
  // workspace has room for any statistics.
  bool fit(const Request& request, int registers);
  [[nodiscard]] std::string name() const;
  [[nodiscard]] std::size_t workspace(const Request& request) const;
  // Given the work of each tile, and what a CTA does once.
  [[nodiscard]] Cost estimate(const Request& request, const Work& tile, const Work& once) const;
  [[nodiscard]] std::optional<Steps> steps(const Request& request,
                                           const KernelTemplate& kernel) const;
};

}  // namespace kiln::conv::depthwise
