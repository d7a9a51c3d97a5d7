#include "conv/tuning/bench.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

namespace kiln::conv {
namespace {

constexpr std::size_t kRotatedBytes = std::size_t{128} << 20;
constexpr std::size_t kMaxSets = 24;
constexpr std::size_t kGranule = 512;
constexpr std::uint8_t kNanByte = 0xff;
constexpr Geometry kSweep{.grid = {1024}, .block = {256}};

std::size_t span_bytes(const Operand& operand) {
  return Tensor{operand.view.type, operand.view.shape, operand.view.strides}.span_bytes();
}
std::size_t room_for(std::size_t bytes) { return round_up(bytes + 1, kGranule); }
long long span_elements(const Operand& operand) {
  return static_cast<long long>(span_bytes(operand) / size_of(operand.view.type));
}

KernelPack helper_pack(const std::string& name, DataType type) {
  return make_pack(
      "#include \"conv/tuning/kernel.cuh\"\n",
      {{.name = name,
        .entry = fmt::format("kiln::device::tuning::{}<{}>", name, device_type(type))}});
}

// Relative to the largest expected value: a few roundings of the output, or of TF32's inputs, or
// what a long sum in another order can differ by.
double tolerance(const Request& request) {
  switch (request.out.view.type) {
    case DataType::kF16: return 0x1p-8;
    case DataType::kBF16: return 0x1p-6;
    case DataType::kF64: return 0x1p-36;
    default: return request.tf32 ? 0x1p-7 : 0x1p-10;
  }
}

}  // namespace

void Bench::prepare(KernelManager& manager, const Request& request) {
  manager.compile_async(helper_pack("fill", request.type), "fill", request.device.arch);
  manager.compile_async(helper_pack("compare", request.out.view.type), "compare",
                        request.device.arch);
}

Bench::Bench(KernelManager& manager, const Request& request, const Operands* callers,
             std::size_t workspace, Stream stream)
    : manager_(manager),
      request_(request),
      scalars_{
          .beta = request.z ? 1.0 : 0.0,
          .coefficient = default_coefficient(static_cast<Activation>(request.epilogue.activation))},
      stream_(OwnedStream::beside(stream, manager.options().device)) {
  const std::vector<Operand> inputs = request.inputs();
  const std::size_t output_bytes = room_for(span_bytes(request.out));
  std::size_t set_bytes = output_bytes;
  for (const Operand& input : inputs)
    set_bytes += callers != nullptr ? 0 : room_for(span_bytes(input));
  const std::size_t least_sets = set_bytes > 8 * kRotatedBytes ? 1 : 2;
  sets_.resize(callers != nullptr
                   ? 1
                   : std::clamp(ceil_div(kRotatedBytes, set_bytes), least_sets, kMaxSets));
  const bool borrows =
      callers != nullptr && callers->workspace() && callers->workspace_size() >= workspace;
  const std::size_t workspace_bytes = borrows ? 0 : room_for(workspace);
  memory_ =
      DeviceBuffer(sets_.size() * set_bytes + output_bytes + workspace_bytes + kGranule, stream_);

  DevicePtr next = memory_.get();
  const auto take = [&](std::size_t bytes) {
    return std::exchange(next, next + static_cast<std::int64_t>(bytes));
  };
  expected_ = take(output_bytes);
  largest_ = take(kGranule);
  const DevicePtr scratch = borrows ? callers->workspace() : take(workspace_bytes);
  for (Operands& set : sets_)
    set.set(request.out.id, take(output_bytes)).workspace(scratch, workspace);
  for (const Operand& input : inputs) {
    if (callers != nullptr) {
      sets_[0].set(input.id, required(*callers, input.id, input.view.name));
      continue;
    }
    const std::size_t each = room_for(span_bytes(input));
    const auto count = static_cast<long long>(sets_.size() * each / size_of(input.view.type));
    manager.get(helper_pack("fill", input.view.type), "fill")->launch(kSweep, stream_, next, count);
    for (Operands& set : sets_) set.set(input.id, take(each));
  }
  if (callers != nullptr) synchronize(stream);  // it may still be writing the inputs
}

void Bench::run_once(const Executable& executable) {
  fill_bytes(sets_[0].at(request_.out.id), kNanByte, span_bytes(request_.out), stream_);
  executable.run(sets_[0], scalars_, stream_);
}

void Bench::set_expected(const Executable& baseline) {
  run_once(baseline);
  copy_on_device(expected_, sets_[0].at(request_.out.id), span_bytes(request_.out), stream_);
}

std::string Bench::check(const Executable& candidate) {
  std::array<double, 2> largest{};
  run_once(candidate);
  fill_bytes(largest_, 0, sizeof largest, stream_);
  if (!compare_) compare_ = manager_.get(helper_pack("compare", request_.out.view.type), "compare");
  compare_->launch(kSweep, stream_, expected_, sets_[0].at(request_.out.id),
                   span_elements(request_.out), largest_);
  copy_to_host(largest.data(), largest_, sizeof largest, stream_);
  const auto [difference, magnitude] = largest;
  if (difference <= tolerance(request_) * magnitude) return {};
  return fmt::format("differs from the direct kernel by {:.3g}, where outputs reach {:.3g}",
                     difference, magnitude);
}

double Bench::time_us(const Executable& candidate) {
  std::vector<std::function<void(Stream)>> calls;
  calls.reserve(sets_.size());
  for (const Operands& set : sets_)
    calls.emplace_back([&](Stream stream) { candidate.run(set, scalars_, stream); });
  return time_calls(stream_, calls);
}

}  // namespace kiln::conv
