#include "conv/launch/box_fusion.h"

#include "conv/cost/instructions.h"

namespace kiln::conv {
namespace {

// As await_source() shares it out.
device::Box as_transformed(const Request& request, const device::Box& box) {
  const int bytes = request.element_bytes();
  return box.moves_in_blocks(bytes) ? box.by_channels(bytes) : box;
}

int count_coefficients(const Request& request, const device::Box& box) {
  const device::PrologueConfig& config = request.prologue->config;
  return ((config.a ? 1 : 0) + (config.b ? 1 : 0)) * box.unit()[device::kChannel];
}

}  // namespace

FusionWork prologue_work(const Request& request, const device::Box& box, int threads) {
  if (!request.prologue) return {};
  const device::Box own = as_transformed(request, box);
  const double warps = threads / 32.0, coefficients = count_coefficients(request, own);
  const double vectors = static_cast<double>(own.size.product()) / own.vector / 32;
  const bool whole = own.pitch[own.along] == 1;
  const int accesses = 2 * (whole ? 1 : own.vector);
  const int width = whole ? ceil_div(own.vector * request.element_bytes(), 4) : 1;
  return {warps * (30 + coefficients) +
              vectors * (4 + accesses + own.vector * prologue_instructions(request)),
          warps * coefficients + vectors * accesses * width};
}

int prologue_registers(const Request& request, const device::Box& box) {
  constexpr int kVectors = 24;  // a batch of them, and one in f32
  if (!request.prologue) return 0;
  return kVectors + count_coefficients(request, as_transformed(request, box));
}

FusionWork moments_work(const Request& request, const device::MomentsTable& table, i64 outputs) {
  if (!request.statistics) return {};
  const double entries = table.entries() / 32.0;
  const int merging_warps = ceil_div(table.images * table.channels, 32);
  return {static_cast<double>(outputs) / 32 * statistics_instructions(request) + 16 * entries +
              100 * merging_warps,
          8 * entries};
}

MomentSlots box_slots(const Request& request, const device::Index& count, i64 stride) {
  if (!request.statistics) return {request, 0};
  const bool per_image = request.statistics->config.per_image;
  return {request, device::Series(count, per_image, static_cast<device::u32>(stride)).slots()};
}

}  // namespace kiln::conv
