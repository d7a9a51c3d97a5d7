#include "conv/launch/elementwise.h"
#include "conv/launch/filter_copy.h"
#include "conv/problem/refusals.h"
#include "conv/rewrite/rewrite.h"

// An 8-bit layer on f16 copies of its inputs, which hold every value exactly. It serves layers too
// thin for the 8-bit kernels, and GPUs that lack the type.
namespace kiln::conv {
namespace {

constexpr DataType kWide = DataType::kF16;

i64 filter_elements(const Request& request) {
  const device::Shape& shape = request.shape;
  return shape.taps() * shape.groups * shape.k * shape.c;
}

Activations source_copy(const Request& request) {
  const Activations source = Activations::source(request);
  return Activations::scratch(request, "widened source", kWide, source, source.sizes);
}

Operand filter_copy(const Request& request) {
  return request.after_scratch(source_copy(request).bytes())
      .scratch("widened w", kWide, {filter_elements(request)});
}

std::size_t scratch_bytes(const Request& request) {
  return round_up(source_copy(request).bytes(), kWorkspaceAlignment) +
         filter_elements(request) * size_of(kWide);
}

std::string refusal(const Request& request) {
  if (!request.is_8_bit()) return "serves 8-bit inputs";
  const device::Shape& shape = request.shape;
  // No copy makes other layouts channels-last where the sizes change.
  const bool has_vectors = shape.c % kVectorBytes == 0 && shape.k % kVectorBytes == 0 &&
                           (shape.source_strides().channel == 1 || !request.runtime_shapes);
  if (has_vectors && sm80_gemm_refusal(request).empty())
    return "the tensor cores take these channels in 8 bits";
  if (std::string why = f32_sums_refusal(request); !why.empty()) return why;
  if (filter_elements(request) > 1 << 30) return "counts the filter's elements in 30 bits";
  const Activations source = Activations::source(request);
  if (std::string why = elementwise_refusal(request, source.channels, source.pixels());
      !why.empty())
    return why;
  return workspace_refusal(request, scratch_bytes(request));
}

Request of_copies(const Request& original) {
  const Activations source = source_copy(original);
  Request request = original.after_scratch(scratch_bytes(original));
  request.type = kWide;
  if (request.shape.transposed()) {
    request.y = source.operand;
    source.put_as_y(request);
  } else {
    request.x = source.operand;
    source.put_as_x(request);
  }
  request.w = filter_copy(original);
  request.shape.w_strides = packed_filter(request.shape, request.shape.c);
  return request;
}

Request pass_of(const Request& request) {
  return elementwise_request(request, Activations::source(request), source_copy(request));
}

Steps copying_steps(const Request& request) {
  const Request pass = pass_of(request);
  const Mapping mapping = map_elements(pass);
  const int slices = count_slices(pass, mapping, device::elementwise::kBatch);
  Request filter =
      filter_request(request, of_copies(request).shape, *request.w, filter_copy(request));
  filter.epilogue.raw = true;
  return {reduce_step(filter, {.from = request.shape.w_strides}, {}),
          elementwise_step("source_pass", pass, mapping, slices)};
}

Cost copying_cost(const Request& request) {
  const Request pass = pass_of(request);
  const double filter_bytes = 1.0 * filter_elements(request) * size_of(kWide);
  return Cost(request.device, {KernelKind::kRepackFilter, 0, filter_bytes}) +
         elementwise_cost(pass, map_elements(pass).vector, pass.bytes_moved());
}

}  // namespace

extern const Rewrite kWidened{
    .algorithm = {.name = "widened",
                  .uses_tensor_cores = true,
                  .takes_8_bit = true,
                  .refusal = refusal},
    .parts = [](const Request& request) { return std::vector{of_copies(request)}; },
    .scratch_bytes = scratch_bytes,
    .before = {copying_steps, copying_cost}};

}  // namespace kiln::conv
