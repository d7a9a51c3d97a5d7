#include "manager/signature.h"

#include <algorithm>

#include "base/fail.h"
#include "base/number.h"
#include "base/text.h"

namespace kiln {
namespace {

constexpr std::array kAxes = {&Dim3::x, &Dim3::y, &Dim3::z};

Signature::List list_of(const Param& param) {
  if (param.kind != Param::Kind::kPointer) return Signature::kScalars;
  if (param.role == Role::kInput) return Signature::kInputs;
  return param.role == Role::kWorkspace ? Signature::kWorkspaces : Signature::kOutputs;
}

// Integers are held widened with their sign, so each serves as any type that holds all its values.
bool widens(DataType from, DataType to) {
  if (is_floating(from) || is_floating(to) || size_of(from) >= size_of(to)) return from == to;
  return is_signed_integer(to) || !is_signed_integer(from);
}

unsigned bit(auto position) { return 1U << static_cast<unsigned>(position); }

std::uint16_t types_where(auto holds) {
  static_assert(static_cast<unsigned>(DataType::kE5M2) < Signature::Slot::kPointerBit);
  unsigned bits = 0;
  for (int type = 0; type <= static_cast<int>(DataType::kE5M2); ++type) {
    if (holds(static_cast<DataType>(type))) bits |= bit(type);
  }
  return bits;
}

std::uint16_t taken_as_is(const Param& param) {
  if (param.alignment > 1) return 0;
  if (param.kind == Param::Kind::kPointer) {
    return bit(Signature::Slot::kPointerBit) | bit(DataType::kU64);
  }
  if (param.kind != Param::Kind::kScalar) return 0;
  return types_where([&](DataType type) { return widens(type, param.type); });
}

// Nothing is read from a workspace that the kernel didn't write, so any memory will do.
std::uint16_t pointees(const Param& param) {
  return types_where([&](DataType type) {
    return param.role == Role::kWorkspace || can_point_to(param.type, type);
  });
}

}  // namespace

Signature::Signature(const KernelSpec& spec)
    : known(spec.params.has_value()), hidden(spec.scratch.size()) {
  for (const Scratch& scratch : spec.scratch) given_scratch += scratch.bytes != 0 ? 1 : 0;
  counts[kWorkspaces] = spec.workspaces.size() + given_scratch;
  if (!known) return;
  for (const Param& param : *spec.params) {
    slots.push_back({list_of(param), taken_as_is(param), pointees(param)});
    ++counts[slots.back().list];
  }
}

GeometryRule::GeometryRule(const KernelData& kernel)
    : kernel_(kernel),
      constant_{.shared = kernel.expressions.shared.constant().value_or(0),
                .cooperative = kernel.spec.cooperative,
                .dependent = kernel.spec.dependent} {
  const KernelExpressions& expressions = kernel.expressions;
  if (expressions.grid) add(*expressions.grid, &Geometry::grid);
  if (expressions.block) add(*expressions.block, &Geometry::block);
  add(expressions.cluster, &Geometry::cluster);
  if (!expressions.shared.constant()) variables_.push_back({&expressions.shared, nullptr, nullptr});
  const auto is_grid_x = [](const Variable& variable) {
    return variable.part == &Geometry::grid && variable.axis == &Dim3::x;
  };
  if (expressions.grid && expressions.block && !kernel.spec.grid_in_clusters &&
      std::ranges::all_of(variables_, is_grid_x)) {
    lone_variable_ = &expressions.grid->front();
  }
}

void GeometryRule::add(const Expression3& axes, Dim3 Geometry::* part) {
  for (std::size_t i = 0; i < axes.size(); ++i) {
    if (const auto value = axes[i].constant()) {
      constant_.*part.*kAxes[i] = *value;
    } else {
      variables_.push_back({&axes[i], part, kAxes[i]});
    }
  }
}

Geometry GeometryRule::evaluate(const Dim3* grid, std::span<const std::int64_t> scalars,
                                int sm_count) const {
  if (!kernel_.expressions.block) refuse("its pack has none, so the caller must give it");
  if (grid == nullptr && !kernel_.expressions.grid) {
    refuse("its pack has no grid, so the caller must give one");
  }
  Geometry result = constant_;
  for (const auto& [expression, part, axis] : variables_) {
    if (grid != nullptr && part == &Geometry::grid) continue;
    (part != nullptr ? result.*part.*axis : result.shared) =
        value_of(*expression, scalars, sm_count);
  }
  if (grid != nullptr) result.grid = *grid;
  for (std::size_t i = 0; kernel_.spec.grid_in_clusters && i < kAxes.size(); ++i) {
    std::int64_t& size = result.grid.*kAxes[i];
    if (__builtin_mul_overflow(size, result.cluster.*kAxes[i], &size)) {
      refuse("the grid times the cluster overflows");
    }
  }
  return result;
}

void GeometryRule::refuse(std::string_view cause) const {
  fail(ErrorCode::kInvalidArgument, "can't find the geometry of kernel {}: {}",
       quote(kernel_.spec.name), cause);
}

}  // namespace kiln
