#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/small_array.h"
#include "launch/program.h"

// From what the caller gave to the array of pointers that the driver takes.
namespace kiln {

// A launch with more parameters than this allocates.
inline constexpr std::size_t kInlineParams = 128;

// The hidden scratch pointers that the caller supplies, after the parameters.
std::size_t given_scratch(const KernelSpec& spec);

// Throws unless the binary takes exactly these arguments. The driver would read past them.
void check_against_binary(const Program& program, const driver::Function& function,
                          std::span<const Argument> arguments);

// Lists, put in the order of the kernel's parameters.
class ArrangedValues {
 public:
  ArrangedValues(const Program& program, const Lists& lists);
  // With every pointer null: enough to evaluate expressions.
  ArrangedValues(const Program& program, Values scalars);

  [[nodiscard]] Values get() const { return values_.view(); }

 private:
  SmallArray<Value, kInlineParams> values_;
};

// Values converted to the signature's types, with the hidden pointers added.
class TypedArguments {
 public:
  TypedArguments(const Program& program, Values values);

  [[nodiscard]] std::span<const Argument> arguments() const { return arguments_.view(); }
  [[nodiscard]] void** params() { return params_.data(); }
  // By parameter, as expressions read them. For a pointer, its address.
  [[nodiscard]] std::span<const std::int64_t> scalars() const { return bits_.view(); }

  // The pack's geometry. `grid`, if given, replaces the pack's.
  [[nodiscard]] Geometry geometry(const Dim3* grid, int sm_count) const;

 private:
  void set(std::size_t index, std::uint64_t bits, std::size_t size, const void* object = nullptr);
  void convert(std::size_t index, const Param& param, const Value& value);
  void check_promise(std::size_t index, std::string_view name, std::size_t alignment,
                     bool is_pointer) const;

  const Program& program_;
  SmallArray<std::int64_t, kInlineParams> bits_;
  SmallArray<Argument, kInlineParams> arguments_;
  SmallArray<void*, kInlineParams> params_;
};

// Throws unless the launch's bindings and buffers agree with each other and with its arguments.
void check_bindings(const Program& program, const Launch& launch);

// A copy of a Launch's arguments, with each binding written in. A context must be current.
class DeclaredArguments {
 public:
  DeclaredArguments(const Program& program, const Launch& launch);

  [[nodiscard]] void** params() { return params_.data(); }

 private:
  SmallArray<std::uint64_t, 1024> words_;
  SmallArray<void*, kInlineParams> params_;
};

}  // namespace kiln
