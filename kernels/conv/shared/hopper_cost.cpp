#include "conv/shared/hopper_cost.h"

#include <cmath>

namespace kiln::conv::hopper {
namespace {

constexpr double kClocksPerUs = 1700;

// Two limits that overlap, but not perfectly.
double overlapped(double a, double b) {
  return std::sqrt(std::sqrt(a * a * a * a + b * b * b * b));
}

}  // namespace

double estimate_us(const Request& request, const Tiling& tiling, const Work& work) {
  const double sms = request.device.sm_count;
  const double ctas =
      static_cast<double>(work.tiles.paired(tiling.multicast).total()) * tiling.cluster();
  const double usable = static_cast<double>(capacity(tiling, request.device)) / tiling.resident;
  const double tiles_per_sm = std::ceil(ctas / usable);
  const double steps = std::ceil(work.steps / tiling.split);

  const double products = steps * work.depth * tiling.tile_blocks();
  const double arriving = steps * (work.row_bytes + work.column_bytes);
  const double math = 0.9 * overlapped(products * tiling.columns / 2,
                                       products * (tiling.columns / 4.0 + 16) + arriving / 128);
  const double fetched =
      steps * (work.row_bytes / (tiling.multicast == Multicast::kRows ? 2 : 1) +
               work.column_bytes / (tiling.multicast == Multicast::kColumns ? 2 : 1));
  const double load = std::max(arriving / 60, fetched / 38 * std::min(1.0, ctas / sms));
  const double loop = std::max(math, load) + 0.1 * std::min(math, load);

  const double epilogue =
      250 + tiling.blocks * tiling.own_columns() * (tiling.store_vector == 8 ? 5.0 : 10.0);
  const double split = tiling.split > 1 ? 600 + tiling.inbox_bytes() / 30.0 : 0;
  const bool hidden = tiling.pingpong || tiling.resident > 1;
  const double each =
      (tiling.resident > 1 ? 1.05 : 1) *
      (hidden ? std::max(loop, (loop + epilogue + split) / 2) : loop + epilogue + split);
  const double chip = (tiles_per_sm - 1) * (each + split) + loop + epilogue + split;
  const double start = (tiling.resident > 1 ? 1.3 : 1.5) + (tiling.cluster() > 1 ? 0.1 : 0);
  return start + overlapped(chip / kClocksPerUs, request.bytes_moved() / 2.9e6);
}

}  // namespace kiln::conv::hopper
