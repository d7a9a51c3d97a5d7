#pragma once

#include "conv/cost/model.h"
#include "conv/gemm_tma/tiling.h"
#include "conv/launch/tensor_maps.h"

namespace kiln::conv::hopper {

// Which operands of an fprop have rows that all end past the tensor's edge.
struct ShortRows {
  bool filter = false;
  bool pixels = false;
};
ShortRows short_rows(const Request& request, const FilterRoute& route);

// What a kernel has to do, averaged over its tiles.
struct Work {
  TileCounts tiles;
  double steps = 0;           // of the ring, for a tile's whole reduction
  double share_of_steps = 1;  // that are left when those in the padding are skipped
  double depth = 4;           // MMAs in each step
  double row_bytes = 0;       // loaded in each step
  double column_bytes = 0;
  double straddling_bytes = 0;  // of those two, in rows that lie in two lines of the L2
  ShortRows short_rows;
  double reread_bytes = 0;  // of the whole source, that the L2 has lost by then
  int steps_per_load = 1;   // of the columns
  double scale = 1;         // of the whole count, to break a tie
};

// Of an fprop, whose last chunk of channels may need fewer MMAs.
double mean_depth(const Request& request, int chunk_bytes);

// Of a box's rows, if they start at multiples of the pitch.
double straddling_share(i64 row_bytes, i64 pitch_bytes);

Cost estimate(const Request& request, const Tiling& tiling, const Work& work);

}  // namespace kiln::conv::hopper
