#include "conv/launch/filter_copy.h"

namespace kiln::conv {

using device::Shape;
using device::Strides;

Strides packed_filter(const Shape& shape, i64 pitch) {
  const i64 row = pitch * shape.axes[0].filter;
  return {pitch * shape.taps(), 1, {pitch, row, row * shape.axes[1].filter}};
}

Request filter_request(const Request& request, Shape shape, const Operand& from,
                       const Operand& to) {
  shape.pass = device::Pass::kBackwardFilter;
  shape.extents = {.z_strides = shape.w_strides};
  for (device::Axis& axis : shape.axes) axis = {.filter = axis.filter};
  return {.shape = shape,
          .type = from.view.type,
          .vector_type = from.view.type,
          .w = from,
          .out = to,
          .device = request.device,
          .aligned = request.aligned};
}

Step reduce_step(const Request& request, const device::split_k::Config& config,
                 const device::Params& params) {
  const Shape& shape = request.shape;
  const i64 vectors = i64{shape.groups} * shape.k * shape.taps() * shape.c / config.vector;
  const KernelTemplate kernel{"split_k", "device/store/split_k.cuh", initialiser(config)};
  return make_step(
      kernel, request,
      {.grid = {ceil_div<i64>(vectors, config.width)}, .block = {config.width, config.height}},
      params);
}

std::size_t repacked_filter_bytes(const Request& request, int pitch) {
  return workspace_for(request.shape.dest_channels() * request.shape.taps() * pitch *
                       request.element_bytes());
}

Step repack_filter(Request& request, int pitch) {
  Shape& shape = request.shape;
  const Strides packed = packed_filter(shape, pitch);
  const Operand copy = request.scratch("repacked w", request.element().filter,
                                       {shape.dest_channels(), packed.outer});

  Shape transposed = shape;
  transposed.c = shape.source_channels();
  transposed.k = shape.dest_channels();
  transposed.w_strides = packed;
  Request repack = filter_request(request, transposed, *request.w, copy);
  repack.epilogue.raw = true;
  device::split_k::Config config{.from = shape.w_strides};
  config.from.outer = shape.w_dest_stride();
  config.from.channel = shape.w_source_stride();

  request.w = copy;
  shape.w_strides = packed;
  if (shape.transposed()) std::swap(shape.w_strides.outer, shape.w_strides.channel);
  return reduce_step(repack, config, {});
}

}  // namespace kiln::conv
