#include "conv/plan/executable.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "conv/problem/element.h"
#include "conv/problem/overlap.h"
#include "kiln/error.h"

namespace kiln::conv {
namespace {

constexpr std::size_t kMaxOperands = 32;

void check_workspace(const Operands& operands, std::size_t needed) {
  const std::size_t given = operands.workspace() ? operands.workspace_size() : 0;
  if (given >= needed) return;
  throw Error(
      ErrorCode::kInvalidArgument,
      fmt::format("the convolution needs {} bytes of workspace, but got {}", needed, given));
}

DevicePtr aligned_workspace(const Operands& operands) {
  return round_up<device::u64>(operands.workspace().address(), kWorkspaceAlignment);
}

device::Scalars resolve_epilogue(const Scalars& scalars, const Epilogue& epilogue) {
  return {scalars.alpha, scalars.beta.value_or(epilogue.residual ? 1 : 0), scalars.gamma,
          scalars.coefficient.value_or(default_coefficient(epilogue.activation))};
}

void check_scales(const device::Scalars& scalars, const Problem& problem) {
  const DataType output = (problem.pass == Pass::kBackwardData ? problem.x : problem.y).type;
  if (output == DataType::kI32 &&
      (scalars.alpha != 1 || scalars.beta != 0 || scalars.output_scale != 1)) {
    throw Error(ErrorCode::kInvalidArgument,
                "an i32 output is the bare sum, so alpha and output_scale must be 1, and beta 0");
  }
  if (scalars.output_scale == 1) return;
  if (!has_8_bit_inputs(problem)) {
    throw Error(
        ErrorCode::kInvalidArgument,
        fmt::format("output_scale is {}, but the inputs aren't of 8 bits", scalars.output_scale));
  }
  if (!std::isnormal(static_cast<float>(scalars.output_scale))) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("output_scale is {}, by which f32 can't divide", scalars.output_scale));
  }
}

}  // namespace

int largest_cluster(const Steps& steps) {
  std::int64_t largest = 1;
  for (const Step& step : steps) {
    const Dim3& cluster = step.geometry.cluster;
    largest = std::max(largest, cluster.x * cluster.y * cluster.z);
  }
  return static_cast<int>(largest);
}

DevicePtr required(const Operands& operands, OperandId id, std::string_view name) {
  if (const std::optional<DevicePtr> pointer = operands.find(id)) return *pointer;
  throw Error(ErrorCode::kInvalidArgument,
              fmt::format("the convolution needs operand {} (id {}), but got {}", name, id,
                          operands.describe()));
}

device::Scalars resolve(const Scalars& scalars, const Problem& problem) {
  device::Scalars resolved = resolve_epilogue(scalars, problem.epilogue);
  if (const auto& prologue = problem.prologue) {
    resolved.prologue_coefficient =
        scalars.prologue_coefficient.value_or(default_coefficient(prologue->activation));
  }
  if (const auto& norm = problem.channel_norm) {
    resolved.norm_coefficient =
        scalars.norm_coefficient.value_or(default_coefficient(norm->activation));
  }
  if (const auto& derivative = problem.derivative) {
    resolved.derivative_coefficient =
        scalars.derivative_coefficient.value_or(default_coefficient(derivative->activation));
    if (derivative->from_result && resolved.derivative_coefficient < 0) {
      throw Error(ErrorCode::kInvalidArgument,
                  fmt::format("derivative_coefficient is {}, but with a negative one the result of "
                              "{} doesn't give its derivative",
                              resolved.derivative_coefficient, to_string(derivative->activation)));
    }
  }
  if (scalars.epsilon < 0 || std::isnan(scalars.epsilon)) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("epsilon is {}, but must be 0 or more", scalars.epsilon));
  }
  resolved.epsilon = scalars.epsilon;
  resolved.output_scale = scalars.output_scale;
  check_scales(resolved, problem);
  return resolved;
}

device::Scalars resolve_second(const ExecuteOptions& options, const Problem& problem) {
  if (!problem.second) return {};
  const device::Scalars first = resolve(options.scalars, problem);
  device::Scalars second = resolve_epilogue(options.second, problem.second->epilogue);
  second.norm_coefficient = first.norm_coefficient;
  second.epsilon = first.epsilon;
  return second;
}

Executable::Executable(KernelManager& manager, std::string name, Steps steps)
    : name_(std::move(name)),
      steps_(std::move(steps)),
      workspace_(workspace_of(steps_)),
      cluster_(largest_cluster(steps_)) {
  for (const Step& step : steps_) {
    Prepared& prepared = prepared_.emplace_back();
    prepared.kernel = manager.get(make_pack(step.kernel), step.kernel.name, {.defer = true});
    for (const Operand& operand : step.operands) prepared.views.push_back(operand.view);
    prepared.accumulating_views = prepared.views;
    for (const Step::Use& use : step.uses) {
      prepared.bindings.push_back(
          {.buffer = use.operand, .offset = use.offset, .map = use.map ? &*use.map : nullptr});
    }
    if (step.output_is_z && step.operands[0].id != kWorkspace)
      prepared.accumulating_views[0].role = Role::kInout;
  }
  add_given(true);
  // The main output goes first, though these are written before it.
  std::ranges::stable_partition(given_, [](const Given& given) {
    return given.operand->id != kRawGradient && given.operand->id != kAmax;
  });
  outputs_ = given_.size();
  add_given(false);
}

void Executable::add_given(bool outputs) {
  for (const Step& step : steps_) {
    for (const Operand& operand : step.operands) {
      const BufferView& view = operand.view;
      const auto is_same = [&](const Given& given) { return given.operand->id == operand.id; };
      if (operand.id == kWorkspace || (view.role != Role::kInput) != outputs ||
          std::ranges::any_of(given_, is_same)) {
        continue;
      }
      if (operand.id == kW1) residual_ = kZ1;
      given_.push_back({&operand, static_cast<std::uint64_t>(
                                      Tensor{view.type, view.shape, view.strides}.span_bytes())});
    }
  }
}

bool Executable::check_operands(const Operands& operands) const {
  bool aligned = true;
  std::array<std::uint64_t, kMaxOperands> addresses;
  for (std::size_t i = 0; i < given_.size(); ++i) {
    const BufferView& view = given_[i].operand->view;
    const std::uint64_t address = required(operands, given_[i].operand->id, view.name).address();
    if (address == 0 && view.shape[0] != 0) {
      throw Error(ErrorCode::kInvalidArgument,
                  fmt::format("the convolution's operand {} is null", view.name));
    }
    if ((address & (size_of(view.type) - 1)) != 0) {
      throw Error(ErrorCode::kInvalidArgument,
                  fmt::format("the convolution's operand {} is at {:#x}, where no {} can start",
                              view.name, address, to_string(view.type)));
    }
    // Bias, scale, coefficients and statistics move an element at a time.
    aligned &= address % kVectorBytes == 0 || (i > 0 && view.shape.size() <= 2);
    addresses[i] = address;
  }
  check_workspace(operands, workspace_);
  check_overlap(operands, std::span(addresses).first(given_.size()));
  return aligned;
}

void Executable::check_overlap(const Operands& operands,
                               std::span<const std::uint64_t> addresses) const {
  const auto refuse_overlap = [&](std::size_t i, const BufferView& written, std::uint64_t address,
                                  std::uint64_t bytes) {
    const BufferView& view = given_[i].operand->view;
    if (addresses[i] >= address + bytes || address >= addresses[i] + given_[i].bytes ||
        !overlap(view, addresses[i], written, address)) {
      return;
    }
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("the convolution's {} at {:#x} overlaps its {} at {:#x}; only a "
                            "residual may, and only as the very same tensor as the output",
                            written.name, address, view.name, addresses[i]));
  };
  for (std::size_t o = 0; o < outputs_; ++o) {
    const BufferView& output = given_[o].operand->view;
    for (std::size_t i = o + 1; i < given_.size(); ++i) {
      const bool in_place = o == 0 && given_[i].operand->id == residual_ &&
                            addresses[i] == addresses[0] &&
                            same_layout(given_[i].operand->view, output);
      if (!in_place) refuse_overlap(i, output, addresses[o], given_[o].bytes);
    }
  }
  if (workspace_ == 0) return;
  const BufferView workspace{
      .name = "workspace", .shape = {static_cast<std::int64_t>(workspace_)}, .strides = {1}};
  for (std::size_t i = 0; i < given_.size(); ++i)
    refuse_overlap(i, workspace, operands.workspace().address(), workspace_);
}

void Executable::run(const Operands& operands, const device::Scalars& first, Stream stream,
                     const device::Scalars& second) const {
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    const Step& step = steps_[i];
    const Prepared& prepared = prepared_[i];
    std::array<DevicePtr, kMaxOperands> addresses;
    for (std::size_t j = 0; j < step.operands.size(); ++j) {
      const Operand& operand = step.operands[j];
      addresses[j] = operand.id == kWorkspace
                         ? aligned_workspace(operands) + static_cast<std::int64_t>(operand.offset)
                         : operands.at(operand.id);
    }
    std::array<std::byte, kMaxParamBytes> params;
    std::memcpy(params.data(), step.params.data(), step.params.size());
    if (step.scalars[0]) std::memcpy(params.data() + *step.scalars[0], &first, sizeof first);
    if (step.scalars[1]) std::memcpy(params.data() + *step.scalars[1], &second, sizeof second);
    const double beta = step.scalars[1] ? second.beta : first.beta;
    const Argument argument{params.data(), step.params.size()};
    prepared.kernel->launch(
        Launch{.geometry = step.geometry,
               .arguments = {&argument, 1},
               .buffers = beta == 0 ? prepared.views : prepared.accumulating_views,
               .addresses = {addresses.data(), step.operands.size()},
               .bindings = prepared.bindings},
        stream);
  }
}

std::vector<KernelRef> Executable::kernels() const {
  std::vector<KernelRef> refs;
  refs.reserve(prepared_.size());
  for (const Prepared& prepared : prepared_)
    refs.push_back({prepared.kernel->pack(), prepared.kernel->name()});
  return refs;
}

void Executable::preload(Stream stream) const {
  for (const Prepared& prepared : prepared_) prepared.kernel->preload(stream);
}

}  // namespace kiln::conv
