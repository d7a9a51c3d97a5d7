#include "conv/plan/find/bench.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <utility>

#include "conv/plan/find/config.h"
#include "conv/plan/selection.h"
#include "conv/problem/layout.h"
#include "kiln/error.h"

namespace kiln::conv {
namespace {

using device::tuning::Tally;

constexpr std::size_t kRotatedBytes = std::size_t{128} << 20;
constexpr std::size_t kMaxSets = 24;
constexpr std::size_t kGranule = 512;
constexpr std::uint8_t kNanByte = 0xff;
// Random 8-bit tensors reach this far, which each such type holds. An 8-bit output's scale brings
// a result of 4 about as far.
constexpr double k8BitRange = 127, k8BitOutputScale = 1.0 / 32;
constexpr Geometry kSweep{.grid = {1024}, .block = {256}};

std::size_t span_bytes(const Operand& operand) {
  return Tensor{operand.view.type, operand.view.shape, operand.view.strides}.span_bytes();
}
std::size_t room_for(std::size_t bytes) { return round_up(bytes + kVectorBytes, kGranule); }
long long span_elements(const Operand& operand) {
  return static_cast<long long>(span_bytes(operand) / size_of(operand.view.type));
}

KernelPack helper_pack(const std::string& name, DataType type) {
  return make_pack(
      fmt::format("#include \"conv/plan/find/kernel.cuh\"\n"
                  "namespace kiln::device {{ using Element = {}; }}\n",
                  element_of(type).device_type),
      {{.name = name,
        .entry = fmt::format("kiln::device::tuning::{}<kiln::device::Element>", name)}});
}

bool normalizes_in_place(const Request& request) {
  return request.channel_norm && request.channel_norm->config.in_place;
}

bool is_8_bit(const Operand& operand) { return size_of(operand.view.type) == 1; }

// Whether more happens to the output after its activation.
bool hides_activation(const Request& request) {
  return is_8_bit(request.out) || request.epilogue.output_scale || request.epilogue.amax ||
         normalizes_in_place(request) || request.derivative ||
         request.last().epilogue.residual_after_activation;
}

// It depends on the output's type and activation alone, so that layers share it.
KernelPack comparison_pack(const Request& request, const Operand& output) {
  Request layer{.out = output};
  if (output.id == request.out.id && !hides_activation(request)) {
    const Request last = request.last();
    layer.epilogue = {.activation = last.epilogue.activation,
                      .propagate_nan = last.epilogue.propagate_nan};
    layer.expression = last.expression;
  }
  return make_pack(
      instantiate({"tuning", "conv/plan/find/kernel.cuh", "{}"}, layer).text,
      {{.name = "compare", .entry = "kiln::device::tuning::compare<kiln::device::Layer>"}});
}

double terms_of(const Request& request) {
  const device::Shape& shape = request.shape;
  const i64 terms = request.is_fprop()
                        ? shape.taps() * shape.source_channels() / count_phases(shape)
                        : shape.y_pixels();
  return static_cast<double>(std::max<i64>(terms, 1));
}

// A few roundings of the output, or of TF32's inputs, or what a long sum in another order can
// differ by. The comparison itself allows an 8-bit output one step.
double tolerance_of_type(const Request& request, DataType type) {
  switch (type) {
    case DataType::kI32: return 0;
    case DataType::kE4M3:
    case DataType::kI8: return 0x1p-10;
    case DataType::kF16: return 0x1p-8;
    case DataType::kBF16: return 0x1p-6;
    case DataType::kF64: return 0x1p-36;
    case DataType::kF32: return request.tf32 ? 0x1p-7 : 0x1p-10;
    default: throw Error(ErrorCode::kUnsupported, "find() has no tolerance for the output's type");
  }
}

// Tensor cores cut fp8 products, and the sum after each 32 of them, 13 bits below the largest. The
// former cuts mostly cancel, and the latter add up.
double tolerance(const Request& request, const Operand& output) {
  const double own = tolerance_of_type(request, output.view.type);
  const bool from_baseline = output.id == request.out.id || output.id == kAmax;
  if (!from_baseline || !request.is_8_bit() || request.type == DataType::kI8) return own;
  const double terms = terms_of(request);
  return own + std::min(0x1p-13 * (3 * std::sqrt(terms) + terms / 32), 0.125);
}

// One factor of each product is scaled so that the terms of a sum have a norm of about 1, where
// activations are neither flat nor straight.
double amplitude(const Request& request, OperandId input) {
  for (const Request* half : {&request, request.second.get()}) {
    if (half == nullptr || (half->is_fprop() ? half->w : half->y)->id != input) continue;
    return 3 / std::sqrt(terms_of(*half));  // a product of two uniform numbers has rms 1/3
  }
  return 1;
}

// The centre and the amplitude of an input's random values. Factors stay away from zero, which
// would hide a channel, and so does whatever an expression may divide by.
std::pair<double, double> range_of(const Request& request, const Operand& operand) {
  if (is_8_bit(operand)) return {0, k8BitRange};
  const OperandId input = operand.id;
  if (std::ranges::count(std::array{kSourceScale, kFilterScale, kResidualScale, kOutputScale},
                         input) > 0)
    return {1, 0.25};
  const bool is_factor = input == kPrologueA || input == kChannelNormWeight ||
                         input == kNormWeight || input == kRawA || input == kVariance ||
                         (input == kPrologueB && !request.prologue->expression.empty());
  return is_factor ? std::pair(1.0, 0.5) : std::pair(0.0, amplitude(request, input));
}

// The large epsilon keeps a norm from magnifying the roundings of a pixel that is nearly flat.
device::Scalars scalars_for(const Request& request) {
  const auto coefficient_of = [](device::Activation activation) {
    return default_coefficient(static_cast<Activation>(activation));
  };
  device::Scalars scalars{.beta = request.z ? 1.0 : 0.0,
                          .coefficient = coefficient_of(request.epilogue.activation),
                          .epsilon = 2};
  if (request.is_8_bit()) scalars.alpha = amplitude(request, kW) / (k8BitRange * k8BitRange);
  if (is_8_bit(request.out)) {
    scalars.beta /= k8BitRange;
    scalars.output_scale = k8BitOutputScale;
  }
  if (request.prologue)
    scalars.prologue_coefficient = coefficient_of(request.prologue->config.activation);
  if (request.channel_norm)
    scalars.norm_coefficient = coefficient_of(request.channel_norm->config.activation);
  if (request.derivative)
    scalars.derivative_coefficient = coefficient_of(request.derivative->config.activation);
  return scalars;
}

Request without_activation(Request request) {
  if (request.second) {
    request.second = std::make_shared<Request>(without_activation(*request.second));
  } else {
    request.epilogue.activation = device::Activation::kIdentity;
    request.epilogue.propagate_nan = true;
    request.expression.clear();
  }
  return request;
}

// With run-time shapes, one compile serves every size of a layer.
Request plainly(Request request) {
  request.runtime_shapes = true;
  request.workspace_limit = 0;
  return request;
}

void append_pass(Steps& steps, const Rewrite& pass, const Request& request) {
  const OwnLaunches& own = pass.after.steps != nullptr ? pass.after : pass.before;
  for (Step& step : own.steps(plainly(request))) {
    step.kernel.serves_many_sizes = true;
    steps.push_back(std::move(step));
  }
}

// They write the other outputs from the main one.
Steps pass_steps(const Request& request) {
  Steps steps;
  if (request.channel_norm && !normalizes_in_place(request)) append_pass(steps, kNormPass, request);
  if (request.statistics) append_pass(steps, kStatisticsPass, request);
  if (request.derivative) {
    Request sums = request;
    sums.derivative->config.activation = device::Activation::kIdentity;
    append_pass(steps, kDerivativePass, sums);
  }
  if (request.norm_backward) append_pass(steps, kNormBackwardPass, request);
  return steps;
}

}  // namespace

Steps baseline_steps(const Request& request) {
  Request plain = plainly(hides_activation(request) ? request : without_activation(request));
  plain.channel_norm.reset();
  plain.statistics.reset();
  plain.derivative.reset();
  Steps steps;
  if (request.norm_backward) {
    append_pass(steps, kNormBackwardPass, request);
    plain = kNormBackwardPass.parts(plain).front();
  }
  const bool sums_bias = request.shape.pass == device::Pass::kBackwardBias;
  Steps sums =
      rank_choices(plain, sums_bias ? kBiasSum.name : kDirect.name).front().build(plain).value();
  std::ranges::move(sums, std::back_inserter(steps));
  if (request.derivative) append_pass(steps, kDerivativePass, request);
  if (normalizes_in_place(request)) append_pass(steps, kNormPass, request);
  return steps;
}

void Bench::prepare(KernelManager& manager, const Request& request) {
  const Arch arch = request.device.arch;
  for (const Operand& input : request.inputs())
    manager.compile_async(helper_pack("fill", input.view.type), "fill", arch);
  for (const Operand& output : request.outputs()) {
    manager.compile_async(helper_pack("measure", output.view.type), "measure", arch);
    manager.compile_async(comparison_pack(request, output), "compare", arch);
  }
  for (const Step& step : pass_steps(request))
    manager.compile_async(make_pack(step.kernel), step.kernel.name, arch);
}

Bench::Bench(KernelManager& manager, const Request& request, const Operands* callers,
             std::size_t workspace, Stream stream)
    : manager_(manager),
      request_(request),
      first_scalars_(scalars_for(request)),
      last_scalars_(scalars_for(request.last())),
      stream_(OwnedStream::beside(stream, manager.options().device)),
      passes_(manager, "", pass_steps(request)) {
  const std::vector<Operand> inputs = request.inputs(), outputs = request.outputs();
  std::size_t output_bytes = 0;
  for (const Operand& output : outputs) output_bytes += room_for(span_bytes(output));
  std::size_t set_bytes = output_bytes;
  for (const Operand& input : inputs) set_bytes += room_for(span_bytes(input));
  const std::size_t least_sets = set_bytes > 8 * kRotatedBytes ? 1 : 2;
  timed_.resize(callers != nullptr
                    ? 1
                    : std::clamp(ceil_div(kRotatedBytes, set_bytes), least_sets, kMaxSets));
  const bool borrows =
      callers != nullptr && callers->workspace() && callers->workspace_size() >= workspace;
  const std::size_t workspace_bytes = borrows ? 0 : room_for(workspace);
  memory_ = DeviceBuffer(timed_.size() * set_bytes + output_bytes + workspace_bytes + 2 * kGranule,
                         stream_);

  DevicePtr next = memory_.get();
  const auto take = [&](std::size_t bytes) {
    return std::exchange(next, next + static_cast<std::int64_t>(bytes));
  };
  sums_ = take(room_for(span_bytes(request.out)));
  tallies_ = take(2 * kGranule);
  const DevicePtr scratch = borrows ? callers->workspace() : take(workspace_bytes);
  for (Operands& set : timed_) {
    set.workspace(scratch, workspace);
    for (const Operand& output : outputs) set.set(output.id, take(room_for(span_bytes(output))));
  }
  checked_ = timed_[0];
  for (const Operand& input : inputs) {
    const std::size_t each = room_for(span_bytes(input));
    const auto count = static_cast<long long>(timed_.size() * each / size_of(input.view.type));
    const auto [centre, spread] = range_of(request, input);
    manager.get(helper_pack("fill", input.view.type), "fill")
        ->launch(kSweep, stream_, next, count, centre, spread);
    if (callers == nullptr) {
      checked_.set(input.id, next);
      for (Operands& set : timed_) set.set(input.id, take(each));
    } else {
      const DevicePtr theirs = required(*callers, input.id, input.view.name);
      const auto misalignment = static_cast<std::int64_t>(theirs.address() % kVectorBytes);
      checked_.set(input.id, take(each) + misalignment);
      timed_[0].set(input.id, theirs);
    }
  }
  for (const Operand& input : inputs) expected_.set(input.id, checked_.at(input.id));
  expected_.set(request.out.id, checked_.at(request.out.id));
  for (const Operand& output : std::span(outputs).subspan(1))
    expected_.set(output.id, take(room_for(span_bytes(output))));
  if (callers != nullptr) synchronize(stream);  // it may still be writing the inputs
}

void Bench::run_once(const Executable& executable) {
  for (const Operand& output : request_.outputs())
    fill_bytes(checked_.at(output.id), kNanByte, span_bytes(output), stream_);
  executable.run(checked_, first_scalars_, stream_, last_scalars_);
}

Bench::Expected Bench::expected(const Operand& output) const {
  if (output.id == request_.out.id) return {sums_, tallies_};
  return {expected_.at(output.id), tallies_ + kGranule};
}

void Bench::measure(const Operand& output) {
  const auto [values, tally] = expected(output);
  fill_bytes(tally, 0, sizeof(Tally), stream_);
  manager_.get(helper_pack("measure", output.view.type), "measure")
      ->launch(kSweep, stream_, values, span_elements(output), tally);
}

std::string Bench::compare(const Operand& output) {
  const auto [values, on_device] = expected(output);
  fill_bytes(on_device + offsetof(Tally, wrong), 0, sizeof(Tally::wrong), stream_);
  manager_.get(comparison_pack(request_, output), "compare")
      ->launch(kSweep, stream_, values, checked_.at(output.id), span_elements(output),
               last_scalars_.coefficient, tolerance(request_, output), on_device);
  Tally tally;
  copy_to_host(&tally, on_device, sizeof tally, stream_);
  if (tally.wrong == 0) return {};
  return fmt::format(
      "{} outputs are wrong: that at offset {} of {} is {:.4g}, but the plain kernels give {:.4g}",
      tally.wrong, tally.offset, output.view.name, tally.actual, tally.expected);
}

void Bench::set_expected(const Executable& baseline) {
  run_once(baseline);
  copy_on_device(sums_, checked_.at(request_.out.id), span_bytes(request_.out), stream_);
  measure(request_.out);
  if (request_.scales.amax)
    copy_on_device(expected_.at(kAmax), checked_.at(kAmax), sizeof(float), stream_);
}

std::string Bench::check(const Executable& candidate) {
  run_once(candidate);
  std::string fault = compare(request_.out);
  const std::vector<Operand> outputs = request_.outputs();
  const auto others = std::span(outputs).subspan(1);
  for (const Operand& output : others) {
    if (output.id != kAmax)
      fill_bytes(expected_.at(output.id), kNanByte, span_bytes(output), stream_);
  }
  passes_.run(expected_, first_scalars_, stream_, last_scalars_);
  for (const Operand& output : others) {
    if (!fault.empty()) break;
    measure(output);
    fault = compare(output);
  }
  return fault;
}

double Bench::time_us(const Executable& candidate) {
  std::vector<std::function<void(Stream)>> calls;
  calls.reserve(timed_.size());
  for (const Operands& set : timed_) {
    calls.emplace_back(
        [&](Stream stream) { candidate.run(set, first_scalars_, stream, last_scalars_); });
  }
  return time_calls(stream_, calls);
}

}  // namespace kiln::conv
