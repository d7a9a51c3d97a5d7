#include "launch/tuner/kernel_bench.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/fail.h"
#include "kiln/log.h"
#include "launch/number.h"

namespace kiln {
namespace {

constexpr std::uint8_t kNanByte = 0xFF;

// A few roundings of the output, or what a long sum in another order can differ by.
double usual_tolerance(DataType type) {
  if (type == DataType::kF16) return 0x1p-8;
  if (type == DataType::kBF16) return 0x1p-6;
  return type == DataType::kF32 ? 0x1p-13 : 0x1p-36;
}

// What is wrong with `actual`, or nothing.
std::string compare(const Param& param, std::string_view expected, std::string_view actual,
                    double tolerance) {
  if (expected == actual) return {};
  const std::size_t size = size_of(param.type);
  const auto bits = [&](std::string_view bytes, std::size_t at) {
    return load_number(&bytes[at], param.type);
  };
  const auto number = [&](std::uint64_t value) {
    return std::bit_cast<double>(*convert_number(value, param.type, DataType::kF64));
  };
  double largest = 0;
  for (std::size_t at = 0; is_floating(param.type) && at < expected.size(); at += size) {
    const double value = number(bits(expected, at));
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  for (std::size_t at = 0; at < expected.size(); at += size) {
    const std::uint64_t want = bits(expected, at);
    const std::uint64_t got = bits(actual, at);
    if (want == got) continue;
    if (is_floating(param.type) && (std::abs(number(want) - number(got)) <= tolerance * largest ||
                                    (std::isnan(number(want)) && std::isnan(number(got))))) {
      continue;
    }
    return fmt::format("{}[{}] is {}, but the default gives {}", param.name, at / size,
                       format_number(got, param.type), format_number(want, param.type));
  }
  return {};
}

}  // namespace

KernelBench::KernelBench(const KernelData& kernel, Values arguments,
                         std::span<const std::int64_t> scalars, int sm_count, OwnedStream stream,
                         std::optional<double> tolerance)
    : stream_(std::move(stream)), tolerance_(tolerance) {
  const std::vector<Param>& params = *kernel.spec.params;
  arguments_.assign(arguments.begin(), arguments.begin() + std::ssize(params));
  const auto bytes_of = [&](std::size_t i) -> std::uint64_t {
    const auto& count = kernel.expressions.counts[i];
    const std::int64_t elements = count ? count->evaluate(scalars, sm_count) : 1;
    return static_cast<std::uint64_t>(std::clamp<std::int64_t>(elements, 0, INT64_MAX / 8)) *
           size_of(params[i].type);
  };
  for (std::size_t i = 0; i < params.size(); ++i) {
    const Param& param = params[i];
    if (param.role != Role::kOutput && param.role != Role::kInout) continue;
    if (param.kind != Param::Kind::kPointer || param.count.empty()) {
      fail(ErrorCode::kInvalidArgument,
           "to check and restore it, tuning kernel '{}' needs '{}' to be a pointer with a count",
           kernel.spec.name, param.name);
    }
    const std::uint64_t address = arguments[i].bits();
    const std::uint64_t bytes = bytes_of(i);
    if (address == 0 || bytes == 0) continue;
    bool is_read = param.role == Role::kInout;
    for (std::size_t j = 0; j < params.size(); ++j) {  // a call in place
      const std::uint64_t other = arguments[j].bits();
      is_read |= j != i && params[j].kind == Param::Kind::kPointer &&
                 params[j].role != Role::kWorkspace && other < address + bytes &&
                 address < other + bytes_of(j);
    }
    written_.push_back({param, DevicePtr(address), DeviceBuffer(bytes, stream_), is_read});
    copy_on_device(written_.back().original.get(), DevicePtr(address), bytes, stream_);
  }
  if (written_.empty()) {
    fail(ErrorCode::kInvalidArgument, "kernel '{}' writes nothing that tuning could check",
         kernel.spec.name);
  }
}

KernelBench::~KernelBench() {
  try {
    restore(stream_, true);
    synchronize(stream_);
  } catch (const Error& error) {
    log(LogLevel::kError, fmt::format("tuning can't restore the buffers: {}", error.what()));
  }
}

void KernelBench::give_workspaces(const Kernel& kernel) {
  const std::vector<Param>& params = *kernel.spec().params;
  std::vector<Value> scalars;
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (params[i].kind != Param::Kind::kPointer) scalars.push_back(arguments_[i]);
  }
  synchronize(stream_);
  workspaces_.clear();
  arguments_.resize(params.size());
  std::size_t next = 0;
  for (const std::size_t bytes : kernel.workspace_sizes(scalars, stream_)) {
    const DeviceBuffer& buffer = workspaces_.emplace_back(std::max<std::size_t>(bytes, 1), stream_);
    fill_bytes(buffer.get(), 0, buffer.size(), stream_);
    while (next < params.size() && params[next].role != Role::kWorkspace) ++next;
    (next < params.size() ? arguments_[next++] : arguments_.emplace_back()) = buffer.get();
  }
}

void KernelBench::restore(Stream stream, bool all) const {
  for (const Written& buffer : written_) {
    if (!all && !buffer.is_read) continue;
    copy_on_device(buffer.address, buffer.original.get(), buffer.original.size(), stream);
  }
}

void KernelBench::run_once(const Kernel& kernel) {
  give_workspaces(kernel);
  for (const Written& buffer : written_) {
    if (!buffer.is_read) fill_bytes(buffer.address, kNanByte, buffer.original.size(), stream_);
  }
  restore(stream_, false);
  kernel.launch_values(arguments_, stream_);
}

std::string KernelBench::download(const Written& buffer) const {
  std::string bytes(buffer.original.size(), '\0');
  copy_to_host(bytes.data(), buffer.address, bytes.size(), stream_);
  return bytes;
}

void KernelBench::set_expected(const Kernel& baseline) {
  run_once(baseline);
  for (Written& buffer : written_) buffer.expected = download(buffer);
}

std::string KernelBench::check(const Kernel& candidate) {
  run_once(candidate);
  for (const Written& buffer : written_) {
    std::string fault = compare(buffer.param, buffer.expected, download(buffer),
                                tolerance_.value_or(usual_tolerance(buffer.param.type)));
    if (!fault.empty()) return fault;
  }
  return {};
}

// A kernel that ran on its own output could take another path, or index out of bounds. So each
// timed launch follows a restore, whose time is then taken off.
double KernelBench::time_us(const Kernel& candidate) {
  const auto time = [&](const std::function<void(Stream)>& call) {
    return time_calls(stream_, {&call, 1});
  };
  if (!restore_us_) {
    const bool restores = std::ranges::any_of(written_, &Written::is_read);
    restore_us_ = restores ? time([&](Stream stream) { restore(stream, false); }) : 0;
  }
  give_workspaces(candidate);
  const double both = time([&](Stream stream) {
    restore(stream, false);
    candidate.launch_values(arguments_, stream);
  });
  return std::max(both - *restore_us_, both / 100);  // the floor keeps the order under noise
}

}  // namespace kiln
