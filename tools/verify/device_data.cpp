#include "verify/device_data.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <functional>

#include "kiln/conv/algorithms.h"

namespace kiln::tools {
namespace {

constexpr std::int64_t kGuard = 4096;

std::int64_t round_up(std::int64_t bytes) { return (bytes + 1023) / 1024 * 1024; }

OperandId last_residual(const Call& call) { return call.problem.second ? conv::kZ1 : conv::kZ; }

std::string check_bands(std::string_view name, DevicePtr start, std::int64_t bytes, Stream stream) {
  for (const std::int64_t offset : {-kGuard, bytes}) {
    std::array<std::uint8_t, kGuard> band{};
    copy_to_host(band.data(), start + offset, band.size(), stream);
    const auto* found = std::ranges::find_if(band, [](std::uint8_t b) { return b != kPoison; });
    if (found == band.end()) continue;
    return fmt::format("wrote byte {} of the {}, which has {}", offset + (found - band.begin()),
                       name, bytes);
  }
  return {};
}

}  // namespace

DeviceData::DeviceData(const HostData& data, const Placement& placement, DeviceBuffer& memory,
                       Stream stream)
    : data_(data),
      stream_(stream),
      outputs_(outputs_of(data.call)),
      output_(outputs_.front().id),
      sets_(placement.sets) {
  const auto place = [&](const Operand& operand) {
    const auto shift = placement.misalignment.find(operand.id);
    const std::int64_t offset =
        set_bytes_ + kGuard +
        static_cast<std::int64_t>(shift == placement.misalignment.end() ? 0 : shift->second);
    slots_[operand.id] = {offset, operand.tensor};
    set_bytes_ = round_up(offset + operand.tensor.span_bytes() + kGuard);
  };
  for (const Operand& output : outputs_) place(output);
  if (data.call.in_place) slots_[last_residual(data.call)] = slots_.at(output_);
  for (const Operand& input : inputs_of(data.call)) {
    if (!slots_.contains(input.id)) place(input);
  }

  const std::size_t workspace_offset =
      sets_ * set_bytes_ + kGuard + placement.workspace_misalignment;
  const std::size_t needed = workspace_offset + placement.workspace + kGuard;
  if (memory.size() < needed) {
    synchronize(stream);
    memory = {};  // first, so that both needn't fit at once
    memory = DeviceBuffer(needed + std::min<std::size_t>(needed, 256 << 20), stream);
  }
  base_ = memory.get();
  workspace_ = base_ + static_cast<std::int64_t>(workspace_offset);

  fill_bytes(base_, kPoison, set_bytes_, stream);
  for (const auto& [id, tensor] : data.inputs) {
    if (tensor.bytes() > 0) copy_to_device(address(id), tensor.data(), tensor.bytes(), stream);
  }
  for (std::int64_t set = 1; set < static_cast<std::int64_t>(sets_); ++set) {
    copy_on_device(base_ + set * set_bytes_, base_, set_bytes_, stream);
  }
}

DevicePtr DeviceData::address(OperandId id, std::size_t set) const {
  return base_ + (static_cast<std::int64_t>(set) * set_bytes_ + slots_.at(id).offset);
}

const HostTensor* DeviceData::old_output() const {
  const auto found = data_.inputs.find(data_.call.in_place ? last_residual(data_.call) : output_);
  return found == data_.inputs.end() ? nullptr : &found->second;
}

Operands DeviceData::operands(std::size_t workspace, std::size_t set) const {
  Operands operands;
  for (const auto& [id, slot] : slots_) operands.set(id, address(id, set));
  if (workspace > 0) operands.workspace(workspace_, workspace);
  return operands;
}

conv::ExecuteOptions DeviceData::execute_options() const {
  return {.scalars = data_.call.scalars, .second = data_.call.second};
}

void DeviceData::reset(std::size_t workspace) const {
  for (const Operand& output : outputs_) {
    fill_bytes(address(output.id) + -kGuard, kPoison, output.tensor.span_bytes() + 2 * kGuard,
               stream_);
  }
  fill_bytes(workspace_ + -kGuard, kPoison, workspace + 2 * kGuard, stream_);
  if (const HostTensor* old = old_output(); old != nullptr && old->bytes() > 0) {
    copy_to_device(address(output_), old->data(), old->bytes(), stream_);
  }
}

HostTensor DeviceData::download(OperandId id) const {
  HostTensor tensor(slots_.at(id).tensor);
  if (tensor.bytes() > 0) copy_to_host(tensor.data(), address(id), tensor.bytes(), stream_);
  return tensor;
}

Outputs DeviceData::outputs() const {
  Outputs all;
  for (const Operand& output : outputs_) all.emplace(output.id, download(output.id));
  return all;
}

std::string DeviceData::check_guards(std::size_t workspace) const {
  for (const auto& [id, name, tensor] : outputs_) {
    std::string damage =
        check_bands(id == output_ ? "output" : name, address(id), tensor.span_bytes(), stream_);
    if (!damage.empty()) return damage;
  }
  return check_bands("workspace", workspace_, static_cast<std::int64_t>(workspace), stream_);
}

Verdict DeviceData::check(const Expectation& expectation, std::size_t workspace,
                          Accuracy accuracy) const {
  Verdict verdict = expectation.check(outputs(), accuracy);
  if (verdict.damage.empty()) verdict.damage = check_guards(workspace);
  return verdict;
}

Verdict DeviceData::verify(const conv::Plan& plan, const Expectation& expectation) const {
  reset(plan.workspace_size());
  plan.execute(operands(plan.workspace_size()), stream_, execute_options());
  return check(expectation, plan.workspace_size(), accuracy_of(plan.name()));
}

double DeviceData::time(const conv::Plan& plan, const TimingOptions& options) const {
  std::vector<std::function<void(Stream)>> calls;
  calls.reserve(sets_);
  for (std::size_t set = 0; set < sets_; ++set) {
    calls.emplace_back([&, given = operands(plan.workspace_size(), set)](Stream stream) {
      plan.execute(given, stream, execute_options());
    });
  }
  return time_calls(stream_, calls, options);
}

std::size_t sets_for_timing(std::int64_t bytes_per_call) {
  constexpr std::int64_t kRotation = 128 << 20;
  const std::int64_t bytes = std::max<std::int64_t>(bytes_per_call, 1);
  return std::clamp<std::int64_t>((kRotation + bytes - 1) / bytes, 2, 24);
}

Accuracy accuracy_of(std::string_view candidate) {
  const auto has = [&](std::string_view name) { return candidate.find(name) != candidate.npos; };
  return {.normwise = has("fft:"), .folded_filter = has("upsampled")};
}

}  // namespace kiln::tools
