#include "conv/gemm_tma/tiling.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <limits>
#include <numeric>

#include "conv/launch/occupancy.h"
#include "conv/launch/tensor_maps.h"
#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"
#include "device/core/phases.h"

namespace kiln::conv::hopper {
namespace {

constexpr int kMaxStages = 16;
constexpr int kLeastStages = 3;
constexpr int kStreamingStages = 2;  // of a second filter, which loads behind the epilogue
constexpr int kPromotedSteps = 8;
// fp8's wgmma cuts what it adds to 14 bits, towards zero. This many terms of one sign lose 3.8%,
// which is what rounding them to e4m3 costs ordinary data.
constexpr int kFp8Run = 2304;

// It has no division, and calls only functions of an instruction or two.
bool is_cheap(std::string_view expression) {
  constexpr std::size_t kMostCharacters = 120;
  constexpr std::array<std::string_view, 8> kCheap{"",     "fminf",       "fmaxf",  "fabsf",
                                                   "fmaf", "__saturatef", "__expf", "__fdividef"};
  if (expression.size() > kMostCharacters) return false;
  std::string word;
  for (const unsigned char c : expression) {
    if (c == '/' || (c == '(' && std::ranges::count(kCheap, word) == 0)) return false;
    if (std::isalnum(c) != 0 || c == '_') {
      word += static_cast<char>(c);
    } else if (std::isspace(c) == 0) {
      word.clear();
    }
  }
  return true;
}

int store_vector(const Request& request, bool pixel_rows = false) {
  if (request.second) return store_vector(request.second_half());
  const int vector = pixel_rows ? 8 : output_vector(request);
  // The packed store unrolls the activation over every accumulator.
  if (vector >= 8 && vector * size_of(request.out.view.type) == kVectorBytes &&
      is_short(request.epilogue.activation, request.expression))
    return vector;
  return vector >= 4 ? 4 : 1;
}

bool stages_whole_tile(const Request& request) {
  return request.channel_norm || request.derivative;
}

// Of the phase that has most.
i64 most_taps(const device::Shape& shape) {
  i64 taps = 1;
  for (int axis = 0; axis < device::kAxes; ++axis) {
    const device::Walk walk = device::walk_of(shape, axis);
    int most = 0;
    for (int phase = 0; phase < walk.phases; ++phase)
      most = std::max(most, device::phase_of(shape, walk, axis, phase).taps);
    taps *= most;
  }
  return taps;
}

// Enough not to spill. Run-time sizes and strides take registers, as does each block's bias.
int spare_registers(const Request& request, int blocks) {
  const bool special_functions = request.epilogue.activation > device::Activation::kLeakyRelu;
  return (request.runtime_shapes ? 64 : 40) + (blocks > 2 ? 8 : 0) +
         (special_functions           ? 16
          : request.epilogue.residual ? 8
                                      : 0) +
         (request.second ? 16 + 4 * blocks : 0) + (request.sums_pixels() ? 8 : 0) +
         (request.epilogue.amax ? 8 : 0) + (request.type == DataType::kI8 ? 8 : 0);
}

int prologue_registers(const Request& request) {
  const ProloguePart& prologue = *request.prologue;
  return 64 + (prologue.a ? 8 : 0) + (prologue.b ? 8 : 0) + (request.runtime_shapes ? 16 : 0) +
         (is_short(prologue.config.activation, prologue.expression) ? 0 : 24);
}

// Trades stages that the ring can spare for buffers, so that more of z arrives during the MMAs.
void make_room_for_z(Tiling& tiling, int stage_bytes, int free_bytes) {
  constexpr int kEnoughStages = 4, kEnoughBytes = 96 << 10;
  const int kept = std::min(tiling.stages, std::max(kEnoughStages, kEnoughBytes / stage_bytes));
  const int each = tiling.consumers * tiling.piece_bytes();
  const int more =
      std::clamp(tiling.pieces() - tiling.buffers, 0, (free_bytes - kept * stage_bytes) / each);
  tiling.buffers += more;
  tiling.stages = std::min(tiling.stages, (free_bytes - more * each) / stage_bytes);
}

// A small second filter stays in shared memory. A larger one streams, which consumers that take
// turns can't share.
int second_stages(const Request& request, const Tiling& tiling) {
  constexpr int kMostKeptBytes = 48 << 10;
  const int steps = second_steps(request, tiling);
  if (i64{steps} * tiling.second_stage_bytes() <= kMostKeptBytes) return steps;
  return tiling.pingpong ? 0 : std::min(steps, kStreamingStages);
}

void add_clusters(std::vector<Tiling>& tilings, Tiling tiling, const Request& request) {
  tilings.push_back(tiling);
  for (const Multicast multicast : {Multicast::kRows, Multicast::kColumns}) {
    tilings.push_back(tiling);
    tilings.back().multicast = multicast;
  }
  // A split pays only for few tiles, which an fprop of unknown size can't count on.
  if (tiling.pingpong || request.second || (request.runtime_shapes && request.is_fprop())) return;
  for (const int split : {2, 3, 4, 6, 8}) {
    tilings.push_back(tiling);
    tilings.back().split = split;
  }
}

// Tiles of a row that are this many columns apart go to the same consumer of the same CTA.
i64 period_of(const Tiling& tiling, const TileCounts& tiles, const DeviceInfo& device) {
  if (tiling.split > 1) return tiles.columns;
  const int stride = capacity(tiling, device) / tiling.cluster() * (tiling.pingpong ? 2 : 1);
  const int period = stride / std::gcd(stride, tiles.paired(tiling.multicast).rows);
  return i64{period} * (tiling.multicast == Multicast::kRows ? 2 : 1);
}

// Small launches wait for their filter longer than for anything else, and can fetch it while the
// kernel before is still running.
void prefetch_filter(device::hopper::Params& params, const Request& request, i64 ctas) {
  constexpr i64 kMostBytes = 6 << 20;
  if (!request.w || request.w->id == kWorkspace) return;
  const BufferView& w = request.w->view;
  const i64 bytes = Tensor{w.type, w.shape, w.strides}.span_bytes() / kVectorBytes * kVectorBytes;
  if (bytes > kMostBytes || bytes > w.shape.product() * request.element_bytes()) return;
  params.filter_bytes = bytes;
  params.prefetch_bytes = round_up<i64>(ceil_div(bytes, ctas), 1024);
}

}  // namespace

bool is_short(device::Activation activation, std::string_view expression) {
  using enum device::Activation;
  if (activation == kExpression) return is_cheap(expression);
  return activation <= kLeakyRelu || activation == kSigmoid || activation == kSilu;
}

int second_steps(const Request& request, const Tiling& tiling) {
  const device::Shape& second = request.second->shape;
  return ceil_div(second.k, tiling.rows()) * ceil_div(second.c, device::hopper::kBlockRows);
}

std::string refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (std::string why = sm90_refusal(request); !why.empty()) return why;
  if (std::string why = tensor_type_refusal(request); !why.empty()) return why;
  if (!request.aligned) return "needs tensors aligned to 16 bytes";
  if (shape.extents.batch == 0) return "the batch is empty";
  constexpr i64 kLimit = (i64{1} << 31) - (1 << 16);
  const i64 x_pixels =
      shape.extents.batch * shape.extents.x[0] * shape.extents.x[1] * shape.extents.x[2];
  if (std::max(x_pixels, shape.y_pixels()) > kLimit ||
      shape.taps() * shape.groups * std::max(shape.c, shape.k) > kLimit) {
    return "counts pixels, and a filter's taps and channels, in 31 bits";
  }
  if ((request.statistics || stages_whole_tile(request)) && store_vector(request) != 8) {
    return "fuses statistics, a channel norm or a derivative only into whole vectors of f16 or "
           "bf16, after a short activation";
  }
  if (request.derivative && request.derivative->config.per_image && !request.sums_pixels())
    return "fuses a derivative for each image only with its sums";
  if (request.channel_norm && (request.statistics || request.second))
    return "fuses a channel norm into neither a pair nor a layer with statistics";
  if (std::string why = fusion_refusal(request); !why.empty() || !request.second) return why;
  const FilterRoute route(request.second_half());
  return route.repacked || route.transposed
             ? "fuses only if TMA can read the second filter's rows as they lie"
             : "";
}

std::string pointwise_refusal(const Request& request) {
  const device::Shape& shape = request.shape;
  if (std::string why = refusal(request); !why.empty()) return why;
  if (shape.groups != 1) return fmt::format("needs one group, not {}", shape.groups);
  if (std::min(shape.c, shape.k) == 1) return "needs two or more input and output channels";
  if (!is_pointwise(shape)) return "needs a filter of one tap, stride 1 and no padding";
  return request.runtime_shapes ? "needs sizes that are compiled in" : "";
}

void add_transformers(std::vector<Tiling>& tilings, int registers) {
  for (Tiling tiling : std::exchange(tilings, {})) {
    tiling.producer_registers = registers;
    for (const int warps : {4, 8}) {
      tiling.transformers = warps - tiling.producers;
      if (tiling.even_registers() >= registers) tilings.push_back(tiling);
    }
  }
}

std::vector<Tiling> arrangements(const Request& request, int row_blocks, int producers) {
  std::vector<Tiling> tilings;
  for (const auto& [consumers, pingpong] :
       {std::pair{1, false}, {2, false}, {2, true}, {3, false}}) {
    for (int blocks = 1; blocks <= 3; ++blocks) {
      Tiling tiling{.consumers = consumers,
                    .pingpong = pingpong,
                    .blocks = blocks,
                    .producers = producers + (request.second ? 1 : 0)};
      tiling.run = request.promotes ? kPromotedSteps : 0;
      tiling.spare_registers = spare_registers(request, blocks);
      const int padded = round_up(row_blocks, tiling.tile_blocks());
      // A pair's tile must hold every middle channel, and a norm's every channel.
      if ((request.second || request.channel_norm) && tiling.tile_blocks() != padded) continue;
      if (3 * padded > 4 * row_blocks) continue;
      add_clusters(tilings, tiling, request);
      tiling.resident = 2;
      // A norm or a derivative holds many terms and values, for which four warpgroups have no room.
      if (consumers < (stages_whole_tile(request) ? 2 : 3) && !pingpong)
        add_clusters(tilings, tiling, request);
    }
  }
  if (request.prologue) add_transformers(tilings, prologue_registers(request));
  return tilings;
}

int longest_run(const Request& request) {
  if (request.element().filter != DataType::kE4M3) return std::numeric_limits<int>::max();
  return kFp8Run / std::min(chunk_bytes(request), request.shape.source_channels());
}

int run_of(const Request& request, const Tiling& tiling, int taps) {
  if (tiling.run > 0) return ceil_div(tiling.run, taps);
  const int run = longest_run(request) / taps;
  const i64 chunks = ceil_div<i64>(i64{request.shape.source_channels()} * request.element_bytes(),
                                   chunk_bytes(request));
  return ceil_div<i64>(most_taps(request.shape) / taps * chunks, tiling.split) > run ? run : 0;
}

bool is_viable(const Tiling& tiling, const TileCounts& tiles, i64 steps) {
  if (tiling.needed_registers() > tiling.consumer_registers() || tiles.total() >= i64{1} << 30)
    return false;
  // ptxas wants one instruction's accumulators to fit the registers that the kernel starts with.
  if (tiling.columns / 2 + 32 > tiling.even_registers()) return false;
  switch (tiling.multicast) {
    case Multicast::kRows: return tiling.tile_blocks() % 2 == 0 && tiles.columns > 1;
    case Multicast::kColumns: return tiling.columns % 16 == 0 && tiles.rows % 2 == 0;
    default: return tiling.split <= steps;
  }
}

int capacity(const Tiling& tiling, const DeviceInfo& device) {
  const int cluster = tiling.cluster();
  // Never none, so that a description with very few SMs can be planned for.
  const auto in_whole_clusters = [&](int ctas) { return std::max(ctas / cluster, 1) * cluster; };
  if (cluster <= 2) return in_whole_clusters(device.sm_count) * tiling.resident;
  // A cluster lies within one GPC, so larger ones leave SMs over. These are the SMs that an H100
  // SXM fills, of its 132, by cluster size and residency.
  constexpr int kFilled[][2] = {{117, 237}, {120, 248}, {110, 235},
                                {102, 234}, {105, 224}, {120, 240}};
  return in_whole_clusters(kFilled[cluster - 3][tiling.resident - 1] * device.sm_count / 132);
}

i64 rounds(const Tiling& tiling, const TileCounts& tiles, const DeviceInfo& device) {
  return ceil_div<i64>(tiles.paired(tiling.multicast).total() * tiling.cluster(),
                       capacity(tiling, device));
}

bool fit(Tiling& tiling, const Request& request, int stage_bytes, int other_bytes,
         i64 steps_per_cta) {
  // The integer wgmma has fewer widths.
  if (request.type == DataType::kI8 && tiling.columns > 32 && tiling.columns % 16 != 0)
    return false;
  const auto budget = static_cast<int>(shared_budget(request.device, tiling.resident));
  const auto useful = static_cast<int>(
      request.runtime_shapes ? kMaxStages : std::min<i64>(kMaxStages, steps_per_cta));
  const auto free_bytes = [&](int piece) {
    Tiling bare = tiling;
    bare.split = 1;
    bare.feed_bytes = 0;
    bare.piece = piece;
    return budget - bare.shared_bytes() - other_bytes;
  };
  const auto stages_with = [&](int piece) {
    return std::min(useful, free_bytes(piece) / stage_bytes);
  };

  if (request.second) {
    tiling.second_stages = second_stages(request, tiling);
    if (tiling.second_stages == 0) return false;
    tiling.second_overlaps = tiling.pingpong && request.second->shape.k > tiling.rows();
    tiling.second_overlaps &= tiling.needed_registers() <= tiling.consumer_registers();
  }
  tiling.store_vector = store_vector(request, tiling.pixel_rows);
  tiling.buffers = stages_whole_tile(request) ? tiling.blocks : 2;
  const int small = tiling.packs() ? 32 : 16;
  const bool larger_is_free =
      tiling.own_columns() > small && stages_with(2 * small) >= std::min(stages_with(small), 6);
  tiling.piece = larger_is_free ? 2 * small : small;
  if (stages_whole_tile(request)) tiling.piece = round_up(tiling.own_columns(), 16);
  tiling.stages = stages_with(tiling.piece);
  if (tiling.stages < std::min(useful, kLeastStages)) return false;
  if ((request.second ? *request.second : request).epilogue.residual && tiling.packs())
    make_room_for_z(tiling, stage_bytes, free_bytes(tiling.piece));
  tiling.feed_bytes = other_bytes + tiling.stages * stage_bytes;
  return tiling.shared_bytes() <= budget;
}

MomentSlots slots_of(const Request& request, const Tiling& tiling, const TileCounts& tiles) {
  if (!request.sums_pixels()) return {request, 0};
  const i64 sets = request.sums_each_image() ? request.shape.extents.batch : 1;
  return {request, std::min(tiles.columns / sets, period_of(tiling, tiles, request.device)) *
                       tiles.layers * tiling.split};
}

std::string name_of(const Tiling& tiling) {
  std::string name = fmt::format("{}x{}", tiling.rows(), tiling.columns);
  name += tiling.pingpong ? "/pingpong" : fmt::format("/wg{}", tiling.consumers);
  if (tiling.multicast != Multicast::kNone)
    name += tiling.multicast == Multicast::kRows ? "/share_rows" : "/share_columns";
  if (tiling.split > 1) name += fmt::format("/split{}", tiling.split);
  if (tiling.resident > 1) name += fmt::format("/resident{}", tiling.resident);
  if (tiling.transformers > 0) name += fmt::format("/transform{}", tiling.transformers);
  return name;
}

Step make_step(KernelTemplate kernel, const Request& request, const Tiling& tiling,
               const TileCounts& tiles, const Maps& maps, const device::Params& params) {
  using Params = device::hopper::Params;
  const i64 wanted = tiles.paired(tiling.multicast).total() * tiling.cluster();
  const i64 ctas =
      tiling.split > 1 ? wanted : std::min<i64>(wanted, capacity(tiling, request.device));
  Params all{.common = params};
  prefetch_filter(all, request, ctas);

  kernel.preamble = define_wgmma(tiling.columns);
  const Geometry geometry{.grid = {ctas},
                          .block = {tiling.threads()},
                          .shared = tiling.shared_bytes(),
                          .cluster = {tiling.cluster()}};
  const Request last = request.last();
  Step step =
      make_chain_step(kernel, request, geometry, all, Params{{.extents = last.shape.extents}});
  if (request.second) {
    step.bind(*last.w, sizeof(Params) + offsetof(Params, row_map),
              FilterRoute(last).map(last, device::hopper::kSwizzleBytes));
  }
  step.bind(maps.row_operand, offsetof(Params, row_map), maps.rows);
  TensorMapRecipe columns = maps.columns;
  columns.round_to_tf32 &= !request.prologue;  // its results are rounded instead
  step.bind(maps.column_operand, offsetof(Params, column_map), columns);
  return step;
}

}  // namespace kiln::conv::hopper
