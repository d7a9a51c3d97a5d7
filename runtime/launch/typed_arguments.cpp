#include <algorithm>

#include "base/fail.h"
#include "launch/arguments.h"
#include "launch/number.h"

namespace kiln {
namespace {

using Kind = Value::Kind;

std::string describe(const Value& value) {
  if (value.kind() == Kind::kPointer) return "a pointer";
  if (value.kind() == Kind::kBytes) return fmt::format("an object of {} bytes", value.size());
  return fmt::format("the {} {}", to_string(value.type()),
                     format_number(value.bits(), value.type()));
}

std::size_t size_of(const Param& param) {
  switch (param.kind) {
    case Param::Kind::kScalar: return size_of(param.type);
    case Param::Kind::kStruct: return param.size;
    case Param::Kind::kTensorMap: return sizeof(TensorMap);
    case Param::Kind::kPointer: break;
  }
  return sizeof(DevicePtr);
}

std::string describe(const Param& param) {
  if (param.kind == Param::Kind::kStruct) return fmt::format("a struct of {} bytes", param.size);
  if (param.kind == Param::Kind::kTensorMap) return "a tensor map";
  return fmt::format("{}{}", to_string(param.type), param.kind == Param::Kind::kPointer ? "*" : "");
}

[[noreturn]] void refuse_count(const Program& program, std::size_t given) {
  const KernelSpec& spec = program.spec();
  std::string names;
  std::size_t count = 0;
  const auto add = [&](std::string_view name) {
    names += fmt::format("{}{}", count++ == 0 ? "" : ", ", name);
  };
  for (const Param& param : spec.params.value_or(std::vector<Param>{})) add(param.name);
  for (std::size_t i = 0; i < given_scratch(spec); ++i) add("scratch");
  fail(ErrorCode::kInvalidArgument, "{} takes {} arguments ({}), but {} were given",
       program.label(), count, names, given);
}

// The parameters and all hidden pointers.
std::size_t total_count(const Program& program, std::size_t given) {
  const KernelSpec& spec = program.spec();
  const std::size_t scratch = given_scratch(spec);
  if (spec.params ? given != spec.params->size() + scratch : given < scratch) {
    refuse_count(program, given);
  }
  return given - scratch + spec.scratch.size();
}

// A CUdeviceptr is a u64, and NULL an integer zero.
bool is_address(const Value& value) {
  if (value.kind() != Kind::kNumber) return value.kind() == Kind::kPointer;
  return value.type() == DataType::kU64 || (value.bits() == 0 && !is_floating(value.type()));
}

}  // namespace

std::size_t given_scratch(const KernelSpec& spec) {
  return std::ranges::count_if(spec.scratch, [](const Scratch& each) { return each.bytes != 0; });
}

TypedArguments::TypedArguments(const Program& program, Values values)
    : program_(program),
      bits_(total_count(program, values.size())),
      arguments_(bits_.size()),
      params_(bits_.size()) {
  const KernelSpec& spec = program.spec();
  const std::size_t visible = bits_.size() - spec.scratch.size();
  for (std::size_t i = 0; i < visible; ++i) {
    const Value& value = values[i];
    if (spec.params) {
      convert(i, (*spec.params)[i], value);
    } else {
      set(i, value.bits(), value.size(), value.data());
    }
  }
  std::size_t next = visible;
  for (std::size_t i = visible; i < bits_.size(); ++i) {
    const Scratch& scratch = spec.scratch[i - visible];
    const Value value = scratch.bytes == 0 ? Value() : values[next++];
    if (!is_address(value)) {
      fail(ErrorCode::kInvalidArgument, "{} takes a pointer for its scratch, but {} was given",
           program.label(), describe(value));
    }
    set(i, value.bits(), sizeof(DevicePtr));
    if (scratch.alignment > 1) check_promise(i, "scratch", scratch.alignment, true);
  }
}

inline void TypedArguments::set(std::size_t index, std::uint64_t bits, std::size_t size,
                                const void* object) {
  bits_[index] = static_cast<std::int64_t>(bits);
  arguments_[index] = {object != nullptr ? object : &bits_[index], size};
  params_[index] = const_cast<void*>(arguments_[index].data);
}

inline void TypedArguments::convert(std::size_t index, const Param& param, const Value& value) {
  const bool is_pointer = param.kind == Param::Kind::kPointer;
  const bool is_scalar = param.kind == Param::Kind::kScalar;
  const std::size_t size = size_of(param);
  std::optional<std::uint64_t> bits;
  if (is_pointer) {
    if (is_address(value)) bits = value.bits();
  } else if (value.kind() == Kind::kBytes) {
    if (value.size() == size && !is_scalar) return set(index, 0, size, value.data());
    if (value.size() == size) bits = load_number(value.data(), param.type);  // such as a __half
  } else if (is_scalar && value.kind() == Kind::kNumber) {
    bits = value.type() == param.type ? value.bits()
                                      : convert_number(value.bits(), value.type(), param.type);
  }
  if (!bits) {
    fail(ErrorCode::kInvalidArgument, "argument '{}' of {} is {}, but {} was given", param.name,
         program_.label(), describe(param), describe(value));
  }
  set(index, *bits, size);
  if (param.alignment > 1) check_promise(index, param.name, param.alignment, is_pointer);
}

void TypedArguments::check_promise(std::size_t index, std::string_view name, std::size_t alignment,
                                   bool is_pointer) const {
  const std::int64_t value = bits_[index];
  if (value % static_cast<std::int64_t>(alignment) == 0) return;
  fail(ErrorCode::kInvalidArgument,
       "argument '{}' of {} is {}, but the kernel was promised a multiple of {}", name,
       program_.label(), is_pointer ? fmt::format("{:#x}", value) : std::to_string(value),
       alignment);
}

Geometry TypedArguments::geometry(const Dim3* grid, int sm_count) const {
  const KernelSpec& spec = program_.spec();
  const KernelExpressions& expressions = program_.data().expressions;
  if (!expressions.block || (grid == nullptr && !expressions.grid)) {
    fail(ErrorCode::kInvalidArgument, "{} has no {} of its own: the caller must give one",
         program_.label(), expressions.block ? "grid" : "geometry");
  }
  const auto evaluate = [&](const Expression3& axes) {
    return Dim3{axes[0].evaluate(scalars(), sm_count), axes[1].evaluate(scalars(), sm_count),
                axes[2].evaluate(scalars(), sm_count)};
  };
  try {
    Geometry result{.grid = grid != nullptr ? *grid : evaluate(*expressions.grid),
                    .block = evaluate(*expressions.block),
                    .shared = expressions.shared.evaluate(scalars(), sm_count),
                    .cluster = evaluate(expressions.cluster),
                    .cooperative = spec.cooperative,
                    .dependent = spec.dependent};
    if (spec.grid_in_clusters &&
        (__builtin_mul_overflow(result.grid.x, result.cluster.x, &result.grid.x) ||
         __builtin_mul_overflow(result.grid.y, result.cluster.y, &result.grid.y) ||
         __builtin_mul_overflow(result.grid.z, result.cluster.z, &result.grid.z))) {
      fail(ErrorCode::kInvalidArgument, "the grid times the cluster overflows");
    }
    return result;
  } catch (const Error& error) {
    fail(error.code(), "can't find the geometry of {}: {}", program_.label(), error.what());
  }
}

}  // namespace kiln
