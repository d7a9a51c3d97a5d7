#include "conv/gemm_tma/cost.h"

#include <cmath>
#include <numeric>

#include "conv/cost/model.h"
#include "conv/problem/layout.h"

namespace kiln::conv::hopper {
namespace {

// Fitted to timings of an H100 SXM; see docs/kernels.md. Rates are for each SM and clock.

constexpr double kSharedBytes = 175;
constexpr double kArrivingBytes = 68;
constexpr double kStraddling = 0.8;  // what a row's second line of the L2 adds
constexpr double kShortRowClocks = 7;
constexpr double kClusterBytes = 10;
constexpr double kLoadLatency = 1600;
constexpr double kSecondGemmLatency = 600;
constexpr double kClocksPerStoredColumn = 6;

constexpr double kClusterStartClocks = 176;
// Two CTAs on an SM take no turns, so their epilogues often coincide.
constexpr double kUnorderedOverlap = 1.17;
// A dependent launch may put two CTAs on one SM while another has none.
constexpr double kCrowding = 1.1;

// For each column of a block. Each tile also waits for the L2, and again for any residual that
// its buffers had no room for.
constexpr double kResidualClocks = 2;
constexpr double kStatisticsClocks = 3;
constexpr double kNormClocks = 4;
constexpr double kDerivativeClocks = 6;
constexpr double kL2Latency = 600;

// For each of a transformer's values and stages. A lone warp issues far less than once a clock.
constexpr double kTransformClocks = 14;
constexpr double kTransformLatency = 300;
// The share of the transformers' time that the MMAs lose too, to shared memory, and of their
// activation's, to the power limit.
constexpr double kTransformDrag = 0.1;
constexpr double kActivationDrag = 0.6;

// Without a prologue, transformers transpose squares of TF32, reading and writing each once.
constexpr double kSquareBytes = 4096;
constexpr double kSquareLatency = 200;
constexpr double kTransposingPasses = 2.7;
constexpr double kTransposingStartClocks = 1200;

// A filter gradient of split values loads little for each MMA, so it runs at the power limit. Idle
// SMs leave their power to the others, whose MMAs then take as little as this share of the time.
constexpr double kUnthrottled = 0.85;

// What a quarter of an SM takes for a warp's values. A special function takes 8 clocks.
double activation_clocks(device::Activation activation, std::string_view expression) {
  using enum device::Activation;
  if (!is_short(activation, expression)) return 30;
  if (activation == kSilu || activation == kSigmoid) return 16;
  return activation == kExpression ? 6 : activation <= kRelu ? 0 : 2;
}

struct TransformClocks {
  double own = 0;
  double drag = 0;  // on the MMAs
};

// For a step's pixels.
TransformClocks transform_clocks(const Request& request, const Tiling& tiling, const Work& work) {
  if (tiling.transformers == 0) return {};
  if (!request.prologue) {
    const double squares = (work.row_bytes + work.column_bytes) / kSquareBytes;
    return {std::ceil(squares / tiling.transformers) * kSquareLatency};
  }
  const double values = work.column_bytes / request.element_bytes() / 32;  // of a warp's
  const double activation =
      activation_clocks(request.prologue->config.activation, request.prologue->expression);
  const double own = values * (kTransformClocks + activation) / tiling.transformers +
                     kTransformLatency / work.steps_per_load;
  return {own, kTransformDrag * own + kActivationDrag * values * activation / 4};
}

// What the epilogue adds to a plain store, for each column of a block, whose 64 values are half a
// warp's for each quarter of the SM.
double fusion_clocks(const Request& request) {
  const Request& last = request.second ? *request.second : request;
  double clocks = activation_clocks(last.epilogue.activation, last.expression) / 2;
  if (last.epilogue.residual) clocks += kResidualClocks;
  if (request.statistics) clocks += kStatisticsClocks;
  if (request.derivative)
    clocks += kDerivativeClocks + activation_clocks(request.derivative->config.activation, "") / 2;
  if (request.channel_norm)
    clocks += kNormClocks + activation_clocks(request.channel_norm->config.activation, "") / 2;
  return clocks;
}

// What a derivative's tensors cost beyond their size where each phase takes scattered pixels, and
// more so if those are shorter than a line.
double scattered_bytes(const Request& request) {
  constexpr double kShare = 0.45;
  const device::Shape& shape = request.shape;
  if (!request.derivative || count_phases(shape) == 1) return 0;
  const double pixel = shape.dest_channels() * request.element_bytes();
  const double waste = std::max(device::hopper::kSwizzleBytes / pixel, 1.0);
  const int tensors = request.derivative->config.tensors() + (request.z ? 2 : 1);
  return kShare * waste * waste * tensors * static_cast<double>(request.out.view.shape.product()) *
         request.element_bytes();
}

// Sharing an fprop's pixels saves far more than the half that it should.
double l2_bytes(const Request& request, const Tiling& tiling, const Work& work) {
  const double pixels_left = request.is_fprop() ? 0.1 : 0.5;
  const double rows_left = tiling.pixel_rows ? pixels_left : 0.5;
  const double columns_left = tiling.pixel_rows ? 0.5 : pixels_left;
  const double lines =
      1 + kStraddling * work.straddling_bytes / (work.row_bytes + work.column_bytes);
  return lines * (work.row_bytes * (tiling.multicast == Multicast::kRows ? rows_left : 1) +
                  work.column_bytes * (tiling.multicast == Multicast::kColumns ? columns_left : 1));
}

double short_row_clocks(const Tiling& tiling, const Work& work) {
  const auto own = [&](bool is_short, double bytes, Multicast shared) {
    return is_short ? bytes / (tiling.multicast == shared ? 2 : 1) : 0;
  };
  return (own(work.short_rows.filter, work.row_bytes, Multicast::kRows) +
          own(work.short_rows.pixels, work.column_bytes, Multicast::kColumns)) /
         device::hopper::kSwizzleBytes * kShortRowClocks;
}

// Of a store that has no vectors. It is slowest where each element has a sector of its own.
double clocks_per_element(const Request& request) {
  const device::Strides strides = request.shape.dest_strides();
  if (strides.channel == 1) return request.is_fprop() ? 0.75 : 0.25;
  if (!request.is_fprop() || strides.spatial[0] != 1) return 1;
  // Phases share their sectors, but are stored far apart in time.
  return request.shape.transposed() && request.shape.axes[0].stride > 1 ? 1.1 : 0.5;
}

}  // namespace

double mean_depth(const Request& request, int chunk_bytes) {
  const double bytes = 1.0 * request.shape.source_channels() * request.element_bytes();
  return std::ceil(bytes / 32) / std::ceil(bytes / chunk_bytes);
}

ShortRows short_rows(const Request& request, const FilterRoute& route) {
  const bool pixels =
      i64{request.shape.source_channels()} * request.element_bytes() < chunk_bytes(request) &&
      chunk_bytes(request) == device::hopper::kSwizzleBytes && request.shape.groups == 1;
  // A single tap stays in the ring.
  return {pixels && !route.padded && !route.transposed && request.shape.taps() > 1, pixels};
}

double straddling_share(i64 row_bytes, i64 pitch_bytes) {
  constexpr i64 kLine = device::hopper::kSwizzleBytes;
  return static_cast<double>(std::max<i64>(row_bytes - std::gcd(pitch_bytes, kLine), 0)) / kLine;
}

Cost estimate(const Request& request, const Tiling& tiling, const Work& work) {
  const double l2_rate = rates_of(request.device).l2_bytes_per_clock;
  const auto ctas =
      static_cast<double>(work.tiles.paired(tiling.multicast).total() * tiling.cluster());
  const double busy = std::min(1.0, ctas / request.device.sm_count);
  const double tiles =
      std::ceil(ctas * tiling.resident / capacity(tiling, request.device));  // of the busiest SM
  // The busiest SM has at least one of the longest tiles.
  const double steps =
      (work.tiles.layers > 1 ? work.steps / tiling.split : std::ceil(work.steps / tiling.split)) *
      (work.share_of_steps + (1 - work.share_of_steps) / tiles);
  const bool two_ctas = tiling.resident > 1 && tiles > 1;

  const double mmas = work.depth * tiling.tile_blocks();
  const double mma_scale = request.promotes && !request.is_fprop()
                               ? std::max(kUnthrottled, ctas / (tiles * request.device.sm_count))
                               : 1;
  const double arriving = work.row_bytes + work.column_bytes;
  const bool transposes = tiling.transformers > 0 && !request.prologue;
  const double passes = 1 + (transposes ? kTransposingPasses : 0);
  const double in_flight = tiling.stages * (two_ctas ? 2 : 1);
  const auto [transform, drag] = transform_clocks(request, tiling, work);
  double loop =
      steps * drag +
      steps * overlapped<3>(
                  {mmas * tiling.columns / 2 * mma_scale,
                   (mmas * (tiling.columns + device::hopper::kBlockRows) * 32 + passes * arriving) /
                       kSharedBytes,
                   (arriving + kStraddling * work.straddling_bytes) / kArrivingBytes,
                   short_row_clocks(tiling, work), l2_bytes(request, tiling, work) * busy / l2_rate,
                   steps * tiles > tiling.stages ? kLoadLatency / in_flight : 0,
                   transform / (two_ctas ? 2 : 1)});

  const double exchange =
      1.0 * tiling.inbox_bytes() * (tiling.split - 1) / tiling.split / kClusterBytes;
  double end = exchange + kClocksPerStoredColumn * tiling.blocks * tiling.own_columns() *
                              std::sqrt(tiling.tile_consumers());
  // That arithmetic keeps the SM busy, so other consumers' can't hide it.
  double fusions = fusion_clocks(request) * tiling.tile_blocks() * tiling.own_columns();
  if (fusions > 0) end += kL2Latency;
  if (tiling.store_vector == 1)
    fusions += clocks_per_element(request) * tiling.rows() * tiling.own_columns();
  end += fusions;
  if ((request.second ? *request.second : request).epilogue.residual)
    end += kL2Latency * (ceil_div(tiling.pieces(), tiling.buffers) - 1);
  if (request.derivative) end += kL2Latency * tiling.blocks * ceil_div(tiling.own_columns(), 128);
  if (request.second) {
    const int steps_after = second_steps(request, tiling);
    const double streamed =
        tiling.second_stages < steps_after ? tiling.second_stage_bytes() / l2_rate : 0;
    loop += steps_after * std::max(4.0 * tiling.tile_blocks() * tiling.columns / 2, streamed);
    end += (end + kSecondGemmLatency) * ceil_div(request.second->shape.k, tiling.rows());
    fusions *= ceil_div(request.second->shape.k, tiling.rows());
  }
  double next_tile =
      tiling.pingpong || two_ctas ? overlapped<3>({loop, (loop + end) / 2, fusions}) : loop + end;
  if (two_ctas) next_tile *= kUnorderedOverlap;
  const bool crowded = tiling.resident > 1 && tiles == 1 && busy > 0.5;
  const double clocks = (tiles - 1) * (next_tile + exchange) + loop * (crowded ? kCrowding : 1) +
                        end + transform * work.steps_per_load;

  return {request.device,
          {.kind = KernelKind::kTmaGemm,
           .sm_clocks = clocks * work.scale,
           .dram_bytes =
               (request.bytes_moved() + scattered_bytes(request) + work.reread_bytes) * work.scale,
           .serial_clocks = (tiling.cluster() > 1 ? kClusterStartClocks : 0) +
                            (transposes ? kTransposingStartClocks : 0)}};
}

}  // namespace kiln::conv::hopper
