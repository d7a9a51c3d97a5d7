#include "conv/problem/request.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "kiln/error.h"

namespace kiln::conv {
namespace {

using device::kAxes;

static_assert(static_cast<int>(Activation::kExpression) ==
              static_cast<int>(device::Activation::kExpression));
static_assert(static_cast<int>(Pass::kBackwardBias) ==
              static_cast<int>(device::Pass::kBackwardBias));

static_assert(static_cast<int>(Padding::kCircular) == static_cast<int>(device::Padding::kCircular));
static_assert(static_cast<int>(Norm::kL2) == static_cast<int>(device::Norm::kL2));

int to_int(std::int64_t value, std::string_view what) {
  constexpr std::int64_t kLimit = 1 << 30;
  if (value > kLimit) {
    throw Error(
        ErrorCode::kUnsupported,
        fmt::format("a convolution's {} is {}, but Kiln's limit is {}", what, value, kLimit));
  }
  return static_cast<int>(value);
}

// Axis 0 is the innermost.
std::int64_t spatial(const Dims& dims, std::size_t leading, int axis, std::int64_t otherwise) {
  const auto rank = static_cast<int>(dims.size() - leading);
  return axis < rank ? dims[dims.size() - 1 - axis] : otherwise;
}

device::Strides strides_of(const Tensor& tensor) {
  device::Strides strides{tensor.strides[0], tensor.strides[1]};
  i64 sizes[kAxes];
  for (int axis = 0; axis < kAxes; ++axis) {
    sizes[axis] = spatial(tensor.shape, 2, axis, 1);
    strides.spatial[axis] = spatial(tensor.strides, 2, axis, 0);
  }
  return regular(strides, tensor.shape[0], tensor.shape[1], sizes);
}

device::Shape shape_of(const Problem& problem) {
  device::Shape shape;
  shape.pass = static_cast<device::Pass>(problem.pass);
  shape.rank = static_cast<int>(problem.y.shape.size()) - 2;
  shape.k = to_int(problem.y.shape[1], "output channel count");
  device::Extents& extents = shape.extents;
  extents.batch = problem.y.shape[0];
  extents.y_strides = strides_of(problem.y);
  for (int axis = 0; axis < kAxes; ++axis) extents.y[axis] = spatial(problem.y.shape, 2, axis, 1);
  if (problem.pass == Pass::kBackwardBias) return shape;

  const Window& window = problem.window;
  shape.groups = static_cast<int>(window.groups);
  shape.k /= shape.groups;
  shape.c = to_int(problem.x.shape[1], "input channel count") / shape.groups;
  shape.flip = window.flip;
  const auto is_padded = [](const Dims& pads) { return std::ranges::max(pads) > 0; };
  if (is_padded(window.pad_low) || is_padded(window.pad_high))
    shape.padding = static_cast<device::Padding>(window.padding);
  shape.w_strides = strides_of(problem.w);
  extents.x_strides = strides_of(problem.x);
  for (int axis = 0; axis < kAxes; ++axis) {
    extents.x[axis] = spatial(problem.x.shape, 2, axis, 1);
    device::Axis& a = shape.axes[axis];
    a = {.filter = to_int(spatial(problem.w.shape, 2, axis, 1), "filter size"),
         .stride = to_int(spatial(window.stride, 0, axis, 1), "stride"),
         .pad = to_int(spatial(window.pad_low, 0, axis, 0), "padding"),
         .dilation = to_int(spatial(window.dilation, 0, axis, 1), "dilation"),
         .upsample = to_int(spatial(window.upsample, 0, axis, 1), "upsampling")};
    if (a.filter == 1) a.dilation = 1;
    to_int(i64{a.filter - 1} * a.dilation, "dilated filter size");
  }
  const auto& residual = problem.epilogue.residual;
  extents.z_strides = residual ? strides_of(*residual) : shape.dest_strides();
  return shape;
}

Operand operand(OperandId id, std::string_view name, const Tensor& tensor,
                Role role = Role::kInput) {
  return {id, {name, role, tensor.type, tensor.shape, tensor.strides}};
}

void assign_operands(Request& request, const Problem& problem) {
  const auto vector = [&](std::int64_t channels) {
    return Tensor{request.vector_type, {channels}, {1}};
  };
  if (problem.pass != Pass::kForward) request.y = operand(kDy, "dy", problem.y);
  if (problem.pass == Pass::kForward || problem.pass == Pass::kBackwardFilter)
    request.x = operand(kX, "x", problem.x);
  if (request.is_fprop()) request.w = operand(kW, "w", problem.w);
  switch (problem.pass) {
    case Pass::kForward: request.out = operand(kY, "y", problem.y, Role::kOutput); break;
    case Pass::kBackwardData: request.out = operand(kDx, "dx", problem.x, Role::kOutput); break;
    case Pass::kBackwardFilter: request.out = operand(kDw, "dw", problem.w, Role::kOutput); break;
    case Pass::kBackwardBias:
      request.out = operand(kDbias, "dbias", vector(problem.y.shape[1]), Role::kOutput);
      break;
  }
  const Epilogue& epilogue = problem.epilogue;
  if (epilogue.residual) request.z = operand(kZ, "z", *epilogue.residual);
  if (epilogue.bias) request.bias = operand(kBias, "bias", vector(request.out.view.shape[1]));
  if (epilogue.scale) request.scale = operand(kScale, "scale", vector(request.out.view.shape[1]));
}

std::optional<Operand> operand_if(bool wanted, OperandId id, std::string_view name,
                                  const Tensor& tensor, Role role = Role::kInput) {
  return wanted ? std::optional(operand(id, name, tensor, role)) : std::nullopt;
}

Tensor reals_for(const Request& request, const Tensor& tensor, Per per) {
  const std::int64_t channels = tensor.shape[1];
  if (per == Per::kChannel) return {request.real_type(), {channels}, {1}};
  return {request.real_type(), {tensor.shape[0], channels}, {channels, 1}};
}

DerivativePart part_of(const Derivative& derivative, const Request& request, const Tensor& output) {
  const device::DerivativeConfig config{
      .activation = static_cast<device::Activation>(derivative.activation),
      .from_result = derivative.from_result,
      .a_and_b = derivative.a_and_b,
      .per_image = derivative.per == Per::kImageAndChannel,
      .norm_groups = static_cast<int>(derivative.norm_groups),
      .affine = derivative.affine,
      .bias_gradient = derivative.bias_gradient};
  const Tensor reals = reals_for(request, output, derivative.per);
  const Tensor totals = reals_for(request, output, Per::kChannel);
  const bool norm = config.has_norm();
  return {config,
          operand_if(config.reads_raw(), kRaw, "raw", output),
          operand_if(config.from_result, kActivated, "activated", output),
          operand_if(config.a_and_b, kRawA, "raw_a", reals),
          operand_if(config.a_and_b, kRawB, "raw_b", reals),
          operand_if(norm, kMean, "mean", reals),
          operand_if(norm, kVariance, "variance", reals),
          operand_if(config.affine, kNormWeight, "norm_weight",
                     {request.vector_type, totals.shape, {1}}),
          operand_if(norm, kNormWeightGradient, "norm_weight_gradient", totals, Role::kOutput),
          operand_if(norm, kNormBiasGradient, "norm_bias_gradient", totals, Role::kOutput),
          operand_if(norm, kNextP, "next_p", reals, Role::kOutput),
          operand_if(norm, kNextQ, "next_q", reals, Role::kOutput),
          operand_if(norm, kNextR, "next_r", reals, Role::kOutput),
          operand_if(config.bias_gradient, kBiasGradient, "bias_gradient", totals, Role::kOutput)};
}

NormBackwardPart part_of(const NormBackward& norm, const Request& request, const Tensor& gradient) {
  const Tensor reals = reals_for(request, gradient, norm.per);
  return {{.per_image = norm.per == Per::kImageAndChannel},
          operand(kSourceRaw, "source_raw", gradient),
          operand(kSourceMean, "source_mean", reals),
          operand(kSourceP, "source_p", reals),
          operand(kSourceQ, "source_q", reals),
          operand(kSourceR, "source_r", reals),
          operand(kRawGradient, "raw_gradient", gradient, Role::kOutput)};
}

void assign_fusions(Request& request, const Problem& problem) {
  const Tensor& source = problem.pass == Pass::kBackwardData ? problem.y : problem.x;
  const Tensor& output = problem.pass == Pass::kBackwardData ? problem.x : problem.y;
  const Tensor weights{request.vector_type, {output.shape[1]}, {1}};

  if (const auto& prologue = problem.prologue) {
    const Tensor reals = reals_for(request, source, prologue->per);
    request.prologue = {{.a = prologue->a,
                         .b = prologue->b,
                         .per_image = prologue->per == Per::kImageAndChannel,
                         .activation = static_cast<device::Activation>(prologue->activation)},
                        prologue->expression,
                        operand_if(prologue->a, kPrologueA, "a", reals),
                        operand_if(prologue->b, kPrologueB, "b", reals)};
  }
  if (const auto& norm = problem.channel_norm) {
    request.channel_norm = {
        {.norm = static_cast<device::Norm>(norm->norm),
         .weight = norm->weight,
         .bias = norm->bias,
         .activation = static_cast<device::Activation>(norm->activation),
         .in_place = norm->in_place},
        operand_if(norm->weight, kChannelNormWeight, "channel_norm_weight", weights),
        operand_if(norm->bias, kChannelNormBias, "channel_norm_bias", weights),
        operand_if(!norm->in_place, kNormalized, "normalized", output, Role::kOutput)};
  }
  if (const auto& statistics = problem.statistics) {
    const Tensor reals = reals_for(request, output, statistics->per);
    const bool normalizes = statistics->norm_groups > 0;
    request.statistics = {{.per_image = statistics->per == Per::kImageAndChannel,
                           .norm_groups = static_cast<int>(statistics->norm_groups),
                           .affine = statistics->affine},
                          operand(kMean, "mean", reals, Role::kOutput),
                          operand(kVariance, "variance", reals, Role::kOutput),
                          operand_if(statistics->affine, kNormWeight, "norm_weight", weights),
                          operand_if(statistics->affine, kNormBias, "norm_bias", weights),
                          operand_if(normalizes, kNextA, "next_a", reals, Role::kOutput),
                          operand_if(normalizes, kNextB, "next_b", reals, Role::kOutput)};
  }
  if (problem.derivative) request.derivative = part_of(*problem.derivative, request, output);
  if (problem.norm_backward) {
    request.norm_backward = part_of(*problem.norm_backward, request,
                                    problem.pass == Pass::kForward ? problem.x : problem.y);
  }
}

void assign_scales(Request& request, const Quantization& scales) {
  const Tensor one{DataType::kF32, {1}, {1}};
  const Tensor each{DataType::kF32, {request.out.view.shape[1]}, {1}};
  device::EpilogueConfig& config = request.epilogue;
  config.raw = request.out.view.type == DataType::kI32;
  config.divides = !config.raw;
  config.source_scale = scales.source_scale;
  config.filter_scale = static_cast<device::FilterScale>(scales.filter_scale);
  config.residual_scale = scales.residual_scale;
  config.output_scale = scales.output_scale;
  config.amax = scales.amax;
  request.scales = {
      operand_if(scales.source_scale, kSourceScale, "source_scale", one),
      operand_if(scales.filter_scale != FilterScale::kNone, kFilterScale, "filter_scale",
                 scales.filter_scale == FilterScale::kChannel ? each : one),
      operand_if(scales.residual_scale, kResidualScale, "residual_scale", one),
      operand_if(scales.output_scale, kOutputScale, "output_scale", one),
      operand_if(scales.amax, kAmax, "amax", one, Role::kOutput)};
}

Request make_pair_request(Problem first, const DeviceInfo& device) {
  const SecondConvolution next = *std::exchange(first.second, std::nullopt);
  first.y = Tensor::packed(first.y.type, first.y.shape, Layout::kChannelsLast);
  Request second = make_request({.x = first.y,
                                 .w = next.w,
                                 .y = next.y,
                                 .window = next.window,
                                 .epilogue = next.epilogue,
                                 .math = first.math,
                                 .channel_norm = std::exchange(first.channel_norm, std::nullopt),
                                 .statistics = std::exchange(first.statistics, std::nullopt)},
                                device);
  const auto rename = [](std::optional<Operand>& operand, OperandId id, std::string_view name) {
    if (!operand) return;
    operand->id = id;
    operand->view.name = name;
  };
  rename(second.x, kWorkspace, "middle");
  rename(second.w, kW1, "w1");
  rename(second.z, kZ1, "z1");
  rename(second.bias, kBias1, "bias1");
  rename(second.scale, kScale1, "scale1");
  second.is_second = true;

  Request pair = make_request(first, device);
  pair.out = second.out;
  pair.channel_norm = std::exchange(second.channel_norm, std::nullopt);
  pair.statistics = std::exchange(second.statistics, std::nullopt);
  pair.second = std::make_shared<const Request>(std::move(second));
  return pair;
}

Request as_half_of(const Request& pair, Request half) {
  half.aligned = pair.aligned;
  half.runtime_shapes = pair.runtime_shapes;
  half.any_strides = pair.any_strides;
  half.contain_nan = pair.contain_nan;
  half.workspace_offset = pair.workspace_offset;
  half.workspace_limit = pair.workspace_limit;
  half = half.after_scratch(pair.middle_bytes());
  if (half.is_second) half.x->offset = pair.workspace_offset;
  return half;
}

void add_given(std::vector<Operand>& all,
               std::initializer_list<const std::optional<Operand>*> operands) {
  for (const auto* each : operands) {
    if (*each && (*each)->id != kWorkspace) all.push_back(**each);
  }
}

double bytes_of(const Operand& operand) {
  return static_cast<double>(operand.view.shape.product()) *
         static_cast<double>(size_of(operand.view.type));
}

}  // namespace

std::vector<Operand> Request::inputs() const {
  std::vector<Operand> all;
  add_given(all, {&x, &w, &y, &z, &bias, &scale});
  add_given(all, {&scales.source, &scales.filter, &scales.residual, &scales.output});
  if (prologue) add_given(all, {&prologue->a, &prologue->b});
  if (second) add_given(all, {&second->w, &second->z, &second->bias, &second->scale});
  if (channel_norm) add_given(all, {&channel_norm->weight, &channel_norm->bias});
  if (statistics) add_given(all, {&statistics->weight, &statistics->bias});
  if (const auto& part = derivative) {
    add_given(all, {&part->raw, &part->activated, &part->a, &part->b, &part->mean, &part->variance,
                    &part->weight});
  }
  if (const auto& part = norm_backward)
    all.insert(all.end(), {part->raw, part->mean, part->p, part->q, part->r});
  return all;
}

std::vector<Operand> Request::outputs() const {
  std::vector<Operand> all{out};
  if (channel_norm) add_given(all, {&channel_norm->normalized});
  if (statistics) {
    all.insert(all.end(), {statistics->mean, statistics->variance});
    add_given(all, {&statistics->next_a, &statistics->next_b});
  }
  if (const auto& part = derivative) {
    add_given(all, {&part->norm_weight_gradient, &part->norm_bias_gradient, &part->p, &part->q,
                    &part->r, &part->bias_gradient});
  }
  if (norm_backward) all.push_back(norm_backward->raw_gradient);
  add_given(all, {&scales.amax});
  return all;
}

Request Request::after_scratch(std::size_t bytes) const {
  const std::size_t taken = round_up(bytes, kWorkspaceAlignment);
  Request request = *this;
  request.workspace_offset += taken;
  request.workspace_limit -= std::min(taken, workspace_limit);
  return request;
}

Operand Request::scratch(std::string_view name, DataType type, const Dims& shape) const {
  return {kWorkspace, {name, Role::kWorkspace, type, shape}, workspace_offset};
}

std::size_t Request::middle_bytes() const {
  return round_up<std::size_t>(second->x->view.shape.product() * size_of(type),
                               kWorkspaceAlignment);
}

Request Request::first_half() const {
  Request half = as_half_of(*this, *this);
  half.second.reset();
  half.channel_norm.reset();
  half.statistics.reset();
  half.out = *second->x;
  half.out.offset = workspace_offset;
  half.out.view.role = Role::kOutput;
  return half;
}

Request Request::second_half() const {
  Request half = as_half_of(*this, *second);
  half.channel_norm = channel_norm;
  half.statistics = statistics;
  return half;
}

double Request::bytes_moved() const {
  double bytes = second ? second->bytes_moved() - bytes_of(*second->x) : bytes_of(out);
  for (const auto* input : {&w, &y, &z}) bytes += *input ? bytes_of(**input) : 0;
  if (channel_norm && channel_norm->normalized) bytes += bytes_of(out);
  if (derivative) bytes += derivative->config.tensors() * bytes_of(out);
  if (!x) return bytes;
  double read = bytes_of(*x);
  for (const device::Axis& axis : shape.axes)
    read *= std::min(1.0, 1.0 * axis.filter / axis.stride);
  return bytes + read;
}

Request make_request(const Problem& problem, const DeviceInfo& device) {
  if (problem.second) return make_pair_request(problem, device);
  const Epilogue& epilogue = problem.epilogue;
  Request request{.shape = shape_of(problem),
                  .epilogue = {.bias = epilogue.bias,
                               .scale = epilogue.scale,
                               .residual = epilogue.residual.has_value(),
                               .activation = static_cast<device::Activation>(epilogue.activation),
                               .propagate_nan = epilogue.propagate_nan,
                               .residual_after_activation = epilogue.residual_after_activation},
                  .expression = epilogue.expression,
                  .type = source_type(problem),
                  .vector_type = *epilogue.vector_type,
                  .tf32 = element_of(source_type(problem)).mma == device::Mma::kRoundedToTf32 &&
                          problem.math == MathMode::kAllowTf32,
                  .device = device};
  assign_operands(request, problem);
  assign_fusions(request, problem);
  if (request.is_8_bit()) assign_scales(request, problem.quantization);
  return request;
}

std::vector<OperandInfo> operands_of(const Problem& problem) {
  const Request request = make_request(validated(problem), {});
  std::vector<OperandInfo> all;
  for (const std::vector<Operand>& operands : {request.outputs(), request.inputs()}) {
    for (const auto& [id, view, offset] : operands)
      all.push_back({id, view.name, view.role, {view.type, view.shape, view.strides}});
  }
  return all;
}

device::Strides regular(const device::Strides& given, i64 outer, i64 channels,
                        const i64 (&pixels)[kAxes]) {
  const i64 sizes[] = {pixels[0], pixels[1], pixels[2], outer};
  i64 strides[] = {given.spatial[0], given.spatial[1], given.spatial[2], given.outer};
  const i64 channel = channels == 1 ? 1 : given.channel;
  const auto* first = std::ranges::find_if(sizes, [](i64 size) { return size > 1; });
  i64 next = first != std::end(sizes) ? strides[first - sizes]
                                      : round_up<i64>(channels * channel, kVectorBytes);
  for (int axis = 0; axis <= kAxes; ++axis) {
    if (sizes[axis] <= 1) strides[axis] = next;
    next = strides[axis] * sizes[axis];
  }
  return {strides[kAxes], channel, {strides[0], strides[1], strides[2]}};
}

}  // namespace kiln::conv
