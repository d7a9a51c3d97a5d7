#include "cli/device_arguments.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "base/fail.h"
#include "base/number.h"
#include "base/text.h"

namespace kiln::cli {
namespace {

TensorMap tiled_map(const Param& param, const tools::Array& array, DevicePtr address) {
  if (array.shape.size() != param.box.size() || param.box.size() > Dims::kMaxRank) {
    fail(ErrorCode::kInvalidArgument, "{} has {} axes, but the box of its tensor map has {}",
         param.name, array.shape.size(), param.box.size());
  }
  TensorMapRecipe recipe{.type = param.type,
                         .rank = static_cast<int>(param.box.size()),
                         .swizzle = static_cast<Swizzle>(std::min(param.swizzle / 32, 3))};
  std::uint64_t stride = size_of(param.type);
  for (std::size_t axis = 0; axis < param.box.size(); ++axis) {
    recipe.sizes[axis] = static_cast<std::uint64_t>(array.shape[param.box.size() - 1 - axis]);
    recipe.box[axis] = static_cast<std::uint32_t>(param.box[axis]);
    recipe.strides[axis] = std::exchange(stride, stride * recipe.sizes[axis]);
  }
  return encode_tensor_map(recipe, address);
}

tools::Array on_device(const HostArgument& argument) {
  const bool rounds =
      tools::is_saved_as_f32(argument.param.type) && argument.array->type == DataType::kF32;
  return rounds ? converted(*argument.array, argument.param.type) : *argument.array;
}

// With its type, which the runtime compares with the kernel's. C++ has no 16-bit floats.
Value to_number(const tools::Array& scalar) {
  const std::uint64_t bits = load_number(scalar.bytes.data(), scalar.type);
  switch (scalar.type) {
    using enum DataType;
    case kF16:
    case kE4M3:
    case kE5M2:
    case kBF16: return Value::bytes(scalar.bytes.data(), scalar.bytes.size());
    case kF32: return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
    case kF64: return std::bit_cast<double>(bits);
    case kBool: return bits != 0;
    case kI8: return static_cast<std::int8_t>(bits);
    case kU8: return static_cast<std::uint8_t>(bits);
    case kI16: return static_cast<std::int16_t>(bits);
    case kU16: return static_cast<std::uint16_t>(bits);
    case kI32: return static_cast<std::int32_t>(bits);
    case kU32: return static_cast<std::uint32_t>(bits);
    case kI64: return static_cast<std::int64_t>(bits);
    case kU64: break;
  }
  return bits;
}

}  // namespace

DeviceArguments::DeviceArguments(const KernelSpec& spec, std::span<const HostArgument> host)
    : host_(host) {
  for (const HostArgument& argument : host) {
    values_.push_back(upload(argument, addresses_.emplace_back()));
    if (spec.params && argument.param.kind != Param::Kind::kPointer)
      scalars_.push_back(values_.back());
  }
}

DevicePtr DeviceArguments::allocate(std::size_t bytes) {
  const DeviceBuffer& buffer = buffers_.emplace_back(std::max<std::size_t>(bytes, 1), stream_);
  fill_bytes(buffer.get(), 0, buffer.size(), stream_);
  return buffer.get();
}

Value DeviceArguments::upload(const HostArgument& argument, DevicePtr& address) {
  if (!argument.array) return nullptr;
  if (argument.param.kind == Param::Kind::kScalar) return to_number(*argument.array);
  if (!argument.is_buffer())
    return Value::bytes(argument.array->bytes.data(), argument.array->bytes.size());
  const tools::Array array = on_device(argument);
  address = allocate(array.bytes.size());
  copy_to_device(address, array.bytes.data(), array.bytes.size(), stream_);
  if (argument.param.kind == Param::Kind::kPointer) {
    return argument.param.type == DataType::kU8 ? address : Value(address, array.type);
  }
  return Value::of(maps_.emplace_back(tiled_map(argument.param, array, address)));
}

void DeviceArguments::add_workspaces(const Kernel& kernel, const Geometry& geometry) {
  std::size_t count = kernel.spec().workspaces.size();
  for (const Scratch& scratch : kernel.spec().scratch) count += scratch.bytes != 0 ? 1 : 0;
  if (count == 0) return;
  const std::vector<std::size_t> sizes = kernel.workspace_sizes(geometry, scalars_, stream_);
  for (const std::size_t size : std::span(sizes).last(count)) values_.emplace_back(allocate(size));
}

tools::Array DeviceArguments::download(std::size_t index) const {
  tools::Array array = on_device(host_[index]);
  copy_to_host(array.bytes.data(), addresses_[index], array.bytes.size(), stream_);
  return tools::is_saved_as_f32(array.type) ? converted(array, DataType::kF32) : array;
}

void StaticArguments::declare(Command& command) {
  command.optional("--with", &with, "A kernel's template arguments and tunables, as T=f16,tile=32")
      .optional("--set", &set, "NAME=FILE.npy, for a kernel's __constant__ or __device__ variable");
}

StaticValues StaticArguments::values() const {
  try {
    return parse_static_values(fmt::format("{}", fmt::join(with, ",")));
  } catch (const Error& error) {
    throw UsageError(fmt::format("--with: {}", error.what()));
  }
}

std::vector<std::filesystem::path> StaticArguments::files() const {
  std::vector<std::filesystem::path> paths;
  paths.reserve(set.size());
  for (const std::string& word : set) paths.emplace_back(word.substr(word.find('=') + 1));
  return paths;
}

void StaticArguments::write_variables(const Kernel& kernel, Stream stream) const {
  for (const std::string& word : set) {
    const std::size_t equals = word.find('=');
    if (equals == std::string::npos)
      throw UsageError("--set: expected NAME=FILE.npy, but got " + quote(word));
    const tools::Array array = tools::read_npy(word.substr(equals + 1));
    kernel.write_variable(word.substr(0, equals), array.bytes.data(), array.bytes.size(), stream);
  }
}

}  // namespace kiln::cli
