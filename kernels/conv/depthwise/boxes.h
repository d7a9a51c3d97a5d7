#pragma once

#include <functional>
#include <string>

#include "conv/depthwise/config.h"
#include "conv/launch/box_fusion.h"

// The host's half of device/load/box.cuh.
namespace kiln::conv::depthwise {

using device::Access;
using device::Box;
using device::Index;
using device::kChannel;
using device::kImage;
using device::depthwise::Tiling;

// What something takes of an SM, summed over a CTA's warps.
struct Work {
  double instructions = 0;
  double wavefronts = 0;  // of shared memory and the L1, which share a data path
  double tensor_clocks = 0;
  double l2_bytes = 0;
  double pieces = 0;       // that those bytes lie in
  double round_trips = 0;  // to global memory, that threads wait for one after another

  Work operator+(const Work& other) const;
  Work operator+(const FusionWork& other) const;
  Work operator*(double times) const;
};

// Of x, or of dy in the data gradient.
Access source_access(const Request& request);
// Of an fprop's output and z together, or of a filter gradient's dy.
Access tiled_access(const Request& request);

// Boxes with sizes but no pitches, for what a tile reads and for the tile itself. The first also
// sets the tiling's lead.
Box source_box(const Request& request, Tiling& tiling, Access access);
Box tiled_box(const Request& request, const Tiling& tiling, Access access);

// Gives a box its pitches: packed from `innermost` outwards, with `padding` added to each.
void lay_out(Box& box, int innermost, const Index& padding = {});

// How many wavefronts a warp's access takes, if each lane's `bytes` are at place(lane) of a box.
int count_wavefronts(const Box& box, int element_bytes, int bytes,
                     const std::function<Index(int)>& place);

// Between the pixels of the tensor that tiled_box() is of.
i64 tiled_pitch(const Request& request);

// Of load_box() or store_box(), with `element_bytes` in the tensor, whose pixels are `pitch`
// elements apart.
Work load_work(const Box& box, int threads, int element_bytes, i64 pitch = 1);
Work store_work(const Box& box, int threads, int element_bytes, i64 pitch);
// The part of either that touches the tensor, in `requests` instructions.
Work touch_work(const Box& box, int element_bytes, i64 pitch, double requests);
// Of load_box() and await_source().
Work source_work(const Request& request, const Box& box, int threads);
// Whether cp.async brings all of a tile's inputs.
bool loads_async(const Request& request, const Box& source, const Box& dest);
// Moving a box is unrolled, which limits its size.
bool is_movable(const Box& box, int threads);

}  // namespace kiln::conv::depthwise
