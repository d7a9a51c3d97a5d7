#include "conv/launch/elementwise.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "conv/problem/layout.h"

namespace kiln::conv {
namespace {

constexpr int kPassThreads = 256;

Activations side_of(const Request& request, bool is_y, const Operand& operand) {
  const device::Shape& shape = request.shape;
  const device::Extents& extents = shape.extents;
  return {operand, shape.groups * (is_y ? shape.k : shape.c),
          std::to_array(is_y ? extents.y : extents.x),
          is_y ? extents.y_strides : extents.x_strides};
}

i64 dest_pixels(const device::Shape& shape) {
  return shape.dest_size(0) * shape.dest_size(1) * shape.dest_size(2);
}

bool has_flat_images(device::Strides strides, const i64 (&sizes)[device::kAxes]) {
  strides.outer = strides.spatial[2] * sizes[2];
  return is_flat(strides, sizes);
}

}  // namespace

Activations Activations::source(const Request& request) {
  const bool is_y = request.shape.transposed();
  return side_of(request, is_y, is_y ? *request.y : *request.x);
}

Activations Activations::output(const Request& request) {
  const Request& last = request.second ? *request.second : request;
  return side_of(last, !last.shape.transposed(), request.out);
}

Activations Activations::scratch(const Request& request, std::string_view name, DataType type,
                                 const Activations& like,
                                 const std::array<i64, device::kAxes>& sizes) {
  const bool last = like.strides.channel == 1;
  const i64 unit = like.channels < kFewChannels ? 1 : kVectorBytes / size_of(type);
  const i64 pixel = last ? round_up<i64>(like.channels, unit) : 1;
  const i64 row = pixel * sizes[0], plane = row * sizes[1], volume = plane * sizes[2];
  const i64 image = last ? volume : volume * like.channels, batch = request.shape.extents.batch;
  return {request.scratch(name, type, {batch, image}), like.channels, sizes,
          regular({image, last ? 1 : volume, {pixel, row, plane}}, batch, like.channels,
                  {sizes[0], sizes[1], sizes[2]})};
}

double Activations::pixels() const { return 1.0 * sizes[0] * sizes[1] * sizes[2]; }

std::size_t Activations::bytes() const {
  return operand.view.shape.product() * size_of(operand.view.type);
}

void Activations::put_as_x(Request& request) const {
  std::ranges::copy(sizes, request.shape.extents.x);
  request.shape.extents.x_strides = strides;
}

void Activations::put_as_y(Request& request) const {
  std::ranges::copy(sizes, request.shape.extents.y);
  request.shape.extents.y_strides = strides;
}

Request elementwise_request(const Request& like, const Activations& from, const Activations& to) {
  Request pass{.shape = {.rank = like.shape.rank,
                         .c = from.channels,
                         .k = to.channels,
                         .extents = {.batch = like.shape.extents.batch, .z_strides = to.strides}},
               .epilogue = {.raw = true},
               .type = from.operand.view.type,
               .vector_type = (like.second ? *like.second : like).vector_type,
               .x = from.operand,
               .out = to.operand,
               .is_second = like.is_second,
               .device = like.device,
               .aligned = like.aligned,
               .runtime_shapes = like.runtime_shapes,
               .any_strides = like.any_strides};
  if (pass.x->id != kWorkspace) pass.x->view.role = Role::kInput;
  from.put_as_x(pass);
  to.put_as_y(pass);
  return pass;
}

std::string elementwise_refusal(const Request& request, int channels, double pixels) {
  const auto batch = static_cast<double>(request.shape.extents.batch);
  if (batch == 0) return "has no image to pass over";
  const bool fits =
      pixels < 0x1p30 && batch * channels < 0x1p30 && batch * channels * pixels < 0x1p38;
  return fits ? "" : "counts an image's pixels, and its blocks, in 30 bits";
}

Mapping map_elements(const Request& pass, int most_vector) {
  const device::Shape& shape = pass.shape;
  const device::Extents& extents = shape.extents;
  const int channels = shape.dest_channels();
  const DataType widest = std::max(pass.type, pass.out.view.type,
                                   [](DataType a, DataType b) { return size_of(a) < size_of(b); });
  const std::array all = {extents.x_strides, extents.y_strides, extents.z_strides};
  Mapping mapping{
      .along_channels = pass.any_strides || (channels > 1 && shape.dest_strides().channel == 1),
      .vector = std::min(most_vector, static_cast<int>(kVectorBytes / size_of(widest))),
      .flat = !pass.runtime_shapes && !shape.resamples() &&
              std::ranges::all_of(all, [&](auto& s) { return has_flat_images(s, extents.x); })};
  if (mapping.along_channels) {
    for (const device::Strides& strides : all)
      mapping.vector = std::min(mapping.vector, channel_vector(pass, strides, channels, widest));
    const int vectors = channels / mapping.vector;
    mapping.width = ceil_div(vectors, ceil_div(vectors, kPassThreads / 4));
    mapping.height = kPassThreads / mapping.width;
    return mapping;
  }
  const i64 pixels = dest_pixels(shape);
  for (const device::Strides& strides : all) {
    const device::Strides planes{strides.outer, channels > 1 ? strides.channel : 0};
    const bool contiguous = mapping.flat && strides.spatial[0] == 1;
    mapping.vector = contiguous ? row_vector(pass, planes, pixels, 0, mapping.vector) : 1;
  }
  const i64 batches = ceil_div<i64>(pixels, i64{mapping.vector} * device::elementwise::kBatch);
  const int wanted =
      pass.runtime_shapes ? 64 : static_cast<int>(std::clamp<i64>(batches, 8, kPassThreads));
  mapping.width =
      std::min(channels, kPassThreads / static_cast<int>(std::bit_ceil<unsigned>(wanted)));
  mapping.height = kPassThreads / static_cast<int>(std::bit_ceil<unsigned>(mapping.width));
  return mapping;
}

int count_slices(const Request& pass, const Mapping& mapping, int steps) {
  constexpr i64 kBlocksToFillAnSm = 8;
  const i64 all = ceil_div<i64>(dest_pixels(pass.shape), mapping.step());
  const i64 others = pass.shape.extents.batch * mapping.channel_blocks(pass.shape.dest_channels());
  const i64 to_fill = std::min(kBlocksToFillAnSm * pass.device.sm_count / others,
                               ceil_div<i64>(all, device::elementwise::kBatch));
  return static_cast<int>(std::max(ceil_div<i64>(all, steps), to_fill));
}

Step elementwise_step(std::string_view name, const Request& pass, const Mapping& mapping,
                      int slices) {
  const device::Shape& shape = pass.shape;
  const i64 blocks = shape.extents.batch * slices * mapping.channel_blocks(shape.dest_channels());
  const std::string header = fmt::format("conv/rewrite/{}/kernel.cuh", name);
  return make_step({name, header, initialiser(mapping)}, pass,
                   {.grid = {blocks}, .block = {mapping.threads()}},
                   device::Params{.extents = shape.extents, .slices = slices});
}

Cost elementwise_cost(const Request& pass, int vector, double bytes) {
  // Of an SM, for each thread's vector and each of its elements.
  constexpr double kClocksPerVector = 0.25, kClocksPerElement = 0.1;
  const device::Shape& shape = pass.shape;
  const double elements = 1.0 * shape.extents.batch * dest_pixels(shape) * shape.dest_channels();
  const double clocks = elements * (kClocksPerVector / vector + kClocksPerElement);
  return {pass.device, {KernelKind::kElementwise, clocks / pass.device.sm_count, bytes}};
}

}  // namespace kiln::conv
