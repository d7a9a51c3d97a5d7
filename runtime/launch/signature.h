#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kiln/launch.h"
#include "kiln/value.h"
#include "store/pack_data.h"

// A KernelSpec, digested once into what a launch needs of it.
namespace kiln {

struct Signature {
  // The members of Lists.
  enum List : std::uint8_t { kInputs, kWorkspaces, kOutputs, kScalars };
  using Counts = std::array<std::size_t, 4>;

  struct Slot {
    List list;
    DataType type;
    bool is_plain;  // a pointer or a number, with no promise to check

    // Whether `value` can go to the kernel with no further look.
    [[nodiscard]] bool takes_as_is(const Value& value) const {
      if (list != kScalars) return is_plain && value.kind() == Value::Kind::kPointer;
      return is_plain && value.kind() == Value::Kind::kNumber && value.type() == type;
    }
  };

  explicit Signature(const KernelSpec& spec);

  bool known;
  std::vector<Slot> slots;
  std::size_t hidden;             // scratch pointers
  std::size_t given_scratch = 0;  // those of them that the caller supplies
  Counts counts{};                // with the given scratch among the workspaces
};

// The pack's geometry, with its constant parts evaluated.
class GeometryRule {
 public:
  explicit GeometryRule(const KernelData& kernel);

  // `grid`, if given, replaces the pack's. `scalars` are by parameter.
  [[nodiscard]] Geometry evaluate(const Dim3* grid, std::span<const std::int64_t> scalars,
                                  int sm_count) const;

 private:
  struct Variable {
    const Expression* expression;
    Dim3 Geometry::* part;  // null for the shared memory
    std::int64_t Dim3::* axis;
  };
  void add(const Expression3& axes, Dim3 Geometry::* part);

  const KernelData& kernel_;
  Geometry constant_;
  std::vector<Variable> variables_;
};

}  // namespace kiln
