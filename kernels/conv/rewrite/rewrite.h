#pragma once

#include "conv/launch/algorithm.h"

namespace kiln::conv {

// What a rewrite launches besides its parts.
struct OwnLaunches {
  Steps (*steps)(const Request&) = nullptr;
  Cost (*cost)(const Request&) = nullptr;
};

// States a problem as one or more others, which run in order. It chooses no kernels for those:
// selection does, and offers the results as its candidates.
struct Rewrite {
  Algorithm algorithm;  // with no `variants`
  // The parts. Their operands keep their views, and their workspace starts after the scratch.
  std::vector<Request> (*parts)(const Request&) = nullptr;
  std::size_t candidates = 12;  // of each part
  std::string_view target;      // the one algorithm that gains by it, if any

  // The workspace that carries results from one launch to a later one.
  std::size_t (*scratch_bytes)(const Request&) = nullptr;
  OwnLaunches before;
  OwnLaunches after;
  // It computes outputs near a NaN again.
  bool repairs = false;
};

// Why `bytes` of scratch don't fit the request's workspace, or nothing.
std::string workspace_refusal(const Request& request, std::size_t bytes);

// The sizes of x once it is upsampled, and padded with anything but zeros.
std::array<i64, device::kAxes> resampled_sizes(const device::Shape& shape);
// For a shape whose x now has those sizes.
void drop_resampling(device::Shape& shape);

// Makes each group's input channels an outermost spatial axis, which the filter covers.
void stack_channels(device::Shape& shape);

// Gives the axes that now have size 1 their strides, and a missing residual the output's.
void make_regular(Request& request);

}  // namespace kiln::conv
