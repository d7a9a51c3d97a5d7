#pragma once

#include <cstdint>

#include "verify/host_data.h"

namespace kiln::tools {

// Seeded choices that are the same with every standard library.
class Dice {
 public:
  explicit Dice(std::uint64_t seed) : state_(mix(seed)) {}

  // Both ends are included.
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low +
           static_cast<std::int64_t>(mix(state_++) % static_cast<std::uint64_t>(high - low + 1));
  }
  bool percent(int chance) { return between(1, 100) <= chance; }
  template <class Value>
  Value among(std::initializer_list<Value> values) {
    return values.begin()[between(0, std::ssize(values) - 1)];
  }

 private:
  std::uint64_t state_;
};

// Each kind leans towards what one family of kernels takes.
enum class ProblemKind {
  kAnything,       // small, with any type, strides, groups and window
  kAligned,        // channels-last, with channels in multiples of 8
  kManyTiles,      // the same, with more tiles than a GPU has SMs
  kLongReduction,  // the same, with few tiles and long sums
  kChannelsFirst,
  kThin,  // at most 4 input or output channels, and patch embeddings
  kDepthwise,
  kNarrow,  // few channels in each group
  kLongFilter,
  kPair,
};

ProblemKind random_kind(Dice& dice);

// What a problem has around its convolution, beside an epilogue.
struct Parts {
  bool prologue = false;
  bool padding = false;  // other than zeros
  bool upsample = false;
  bool channel_norm = false;
  bool statistics = false;
  // A pair drops these two.
  bool derivative = false;  // not with the two above
  bool norm_backward = false;
  bool operator==(const Parts&) const = default;
};

// At least one, and only one half the time.
Parts random_parts(Dice& dice);

// A valid call. If `exact`, its activations are piecewise linear and its scalars are multiples of
// a quarter, so that on small integers the convolution is due exactly.
Call random_call(Dice& dice, ProblemKind kind, bool exact, const Parts& parts = {});

}  // namespace kiln::tools
