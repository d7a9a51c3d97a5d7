#include "launch/signature.h"

#include "base/fail.h"
#include "base/text.h"

namespace kiln {
namespace {

constexpr std::array kAxes = {&Dim3::x, &Dim3::y, &Dim3::z};

Signature::List list_of(const Param& param) {
  if (param.kind != Param::Kind::kPointer) return Signature::kScalars;
  if (param.role == Role::kInput) return Signature::kInputs;
  return param.role == Role::kWorkspace ? Signature::kWorkspaces : Signature::kOutputs;
}

}  // namespace

Signature::Signature(const KernelSpec& spec)
    : known(spec.params.has_value()), hidden(spec.scratch.size()) {
  for (const Scratch& scratch : spec.scratch) given_scratch += scratch.bytes != 0 ? 1 : 0;
  counts[kWorkspaces] = spec.workspaces.size() + given_scratch;
  if (!known) return;
  for (const Param& param : *spec.params) {
    const bool is_word = param.kind == Param::Kind::kPointer || param.kind == Param::Kind::kScalar;
    slots.push_back({list_of(param), param.type, is_word && param.alignment <= 1});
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
  const KernelExpressions& expressions = kernel_.expressions;
  if (!expressions.block || (grid == nullptr && !expressions.grid)) {
    fail(ErrorCode::kInvalidArgument, "kernel {} has no {} of its own: the caller must give one",
         quote(kernel_.spec.name), expressions.block ? "grid" : "geometry");
  }
  Geometry result = constant_;
  try {
    for (const auto& [expression, part, axis] : variables_) {
      if (grid != nullptr && part == &Geometry::grid) continue;
      (part != nullptr ? result.*part.*axis : result.shared) =
          expression->evaluate(scalars, sm_count);
    }
    if (grid != nullptr) result.grid = *grid;
    for (std::size_t i = 0; kernel_.spec.grid_in_clusters && i < kAxes.size(); ++i) {
      std::int64_t& size = result.grid.*kAxes[i];
      if (__builtin_mul_overflow(size, result.cluster.*kAxes[i], &size)) {
        fail(ErrorCode::kInvalidArgument, "the grid times the cluster overflows");
      }
    }
  } catch (const Error& error) {
    fail(error.code(), "can't find the geometry of kernel {}: {}", quote(kernel_.spec.name),
         error.what());
  }
  return result;
}

}  // namespace kiln
