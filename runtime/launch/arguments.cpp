#include "launch/arguments.h"

#include <array>
#include <cstring>

#include "base/fail.h"
#include "driver/tensor_map.h"

namespace kiln {
namespace {

using Counts = Signature::Counts;
using enum Signature::List;

std::string describe(const Counts& counts) {
  return fmt::format("{} inputs, {} workspaces, {} outputs and {} scalars", counts[kInputs],
                     counts[kWorkspaces], counts[kOutputs], counts[kScalars]);
}

std::size_t checked_count(const Program& program, const Lists& lists) {
  const Signature& signature = program.signature();
  const Counts given = {lists.inputs.size(), lists.workspaces.size(), lists.outputs.size(),
                        lists.scalars.size()};
  if (signature.known && given != signature.counts) {
    fail(ErrorCode::kInvalidArgument, "{} takes {}, but {} were given", program.label(),
         describe(signature.counts), describe(given));
  }
  const std::size_t workspaces = signature.counts[kWorkspaces];
  if (given[kWorkspaces] < workspaces ||
      (given[kWorkspaces] > workspaces && !program.spec().workspaces.empty())) {
    fail(ErrorCode::kInvalidArgument, "{} takes {} workspaces, but {} were given", program.label(),
         workspaces, given[kWorkspaces]);
  }
  return given[kInputs] + given[kWorkspaces] + given[kOutputs] + given[kScalars];
}

std::size_t words_for(const Argument& argument) { return (argument.size + 7) / 8; }

std::size_t total_words(std::span<const Argument> arguments) {
  std::size_t words = 0;
  for (const Argument& argument : arguments) words += words_for(argument);
  return words;
}

}  // namespace

void check_against_binary(const Program& program, const driver::Function& function,
                          std::span<const Argument> arguments) {
  const std::vector<std::size_t>& sizes = function.param_sizes();
  if (arguments.size() != sizes.size()) {
    fail(ErrorCode::kInvalidArgument, "{} takes {} arguments in its binary, but {} were given",
         program.label(), sizes.size(), arguments.size());
  }
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (arguments[i].size == sizes[i]) continue;
    fail(ErrorCode::kInvalidArgument,
         "argument {} of {} has {} bytes in its binary, but {} were given", i, program.label(),
         sizes[i], arguments[i].size);
  }
}

ArrangedValues::ArrangedValues(const Program& program, const Lists& lists)
    : values_(checked_count(program, lists)) {
  const std::array pointers = {&lists.inputs, &lists.workspaces, &lists.outputs};
  Counts taken{};
  std::size_t next = 0;
  const auto take = [&](Signature::List list) {
    const std::size_t index = taken[list]++;
    values_[next++] = list == kScalars ? lists.scalars[index] : Value((*pointers[list])[index]);
  };
  const Signature& signature = program.signature();
  if (signature.known) {
    for (const Signature::Slot& slot : signature.slots) take(slot.list);
  } else {
    while (taken[kInputs] < lists.inputs.size()) take(kInputs);
    while (taken[kOutputs] < lists.outputs.size()) take(kOutputs);
    while (taken[kWorkspaces] + signature.given_scratch < lists.workspaces.size())
      take(kWorkspaces);
    while (taken[kScalars] < lists.scalars.size()) take(kScalars);
  }
  while (next < values_.size()) take(kWorkspaces);
}

ArrangedValues::ArrangedValues(const Program& program, Values scalars)
    : values_(program.signature().slots.size() + program.signature().given_scratch) {
  const Signature& signature = program.signature();
  if (signature.known && scalars.size() != signature.counts[kScalars]) {
    fail(ErrorCode::kInvalidArgument, "{} takes {} scalars, but {} were given", program.label(),
         signature.counts[kScalars], scalars.size());
  }
  std::size_t next = 0;
  for (std::size_t i = 0; i < signature.slots.size(); ++i) {
    if (signature.slots[i].list == kScalars) values_[i] = scalars[next++];
  }
}

void check_bindings(const Program& program, const Launch& launch) {
  if (launch.addresses.size() != launch.buffers.size()) {
    fail(ErrorCode::kInvalidArgument, "a launch of {} has {} buffers, but {} addresses",
         program.label(), launch.buffers.size(), launch.addresses.size());
  }
  for (const Binding& binding : launch.bindings) {
    if (binding.buffer >= launch.buffers.size() || binding.argument >= launch.arguments.size()) {
      fail(ErrorCode::kInvalidArgument,
           "a launch of {} binds buffer {} to argument {}, but has {} buffers and {} arguments",
           program.label(), binding.buffer, binding.argument, launch.buffers.size(),
           launch.arguments.size());
    }
    const std::size_t size = binding.map != nullptr ? sizeof(TensorMap) : sizeof(DevicePtr);
    const std::size_t room = launch.arguments[binding.argument].size;
    if (binding.offset > room || room - binding.offset < size) {
      fail(ErrorCode::kInvalidArgument,
           "a launch of {} binds '{}' as {} bytes at offset {} of argument {}, which has {}",
           program.label(), launch.buffers[binding.buffer].name, size, binding.offset,
           binding.argument, room);
    }
  }
}

DeclaredArguments::DeclaredArguments(const Program& program, const Launch& launch)
    : words_(total_words(launch.arguments)), params_(launch.arguments.size()) {
  check_bindings(program, launch);
  std::uint64_t* next = words_.data();
  for (std::size_t i = 0; i < params_.size(); ++i) {
    const Argument& argument = launch.arguments[i];
    params_[i] = argument.data != nullptr ? std::memcpy(next, argument.data, argument.size)
                                          : std::memset(next, 0, argument.size);
    next += words_for(argument);
  }
  for (const Binding& binding : launch.bindings) {
    const DevicePtr base = launch.addresses[binding.buffer];
    const DevicePtr address = base ? base + binding.displacement : base;
    std::byte* place = static_cast<std::byte*>(params_[binding.argument]) + binding.offset;
    if (binding.map == nullptr) {
      std::memcpy(place, &address, sizeof(address));
      continue;
    }
    try {
      driver::encode_tensor_map(*binding.map, address, place);
    } catch (const Error& error) {
      throw Error(error.code(),
                  fmt::format("buffer '{}' of {}: {}", launch.buffers[binding.buffer].name,
                              program.label(), error.what()),
                  error.driver_result());
    }
  }
}

}  // namespace kiln
