#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "conv/cost/model.h"
#include "conv/launch/step.h"

namespace kiln::conv {

// One configuration of an algorithm.
struct Variant {
  std::string config;  // unique within the algorithm
  Cost cost;
  std::size_t workspace = 0;
  // Takes any request with the same channels and filter that the algorithm doesn't refuse, so that
  // a plan keeps its configuration when sizes change. Empty if that one doesn't fit.
  std::function<std::optional<Steps>(const Request&)> build;
  // It computes again the outputs that its fast path got wrong, so its time depends on the data.
  bool repairs = false;
  bool is_last_resort = false;  // it ranks after all that aren't, whatever its cost
};

enum class Serves { kSingles, kPairs, kBoth };

// The parts of a request that an algorithm takes. Selection offers it no request with another.
struct Fuses {
  bool prologue = false;
  bool resampling = false;  // padding other than zeros, and upsampling
  bool channel_norm = false;
  bool statistics = false;
  bool derivative = false;
  bool norm_backward = false;
};

// But for a norm's backward, whose own pass comes first.
inline constexpr Fuses kFusesAll{true, true, true, true, true};

// Both functions are pure. Every algorithm is deterministic.
struct Algorithm {
  std::string_view name;
  Serves serves = Serves::kSingles;
  bool uses_tensor_cores = false;
  bool takes_any_strides = false;  // see Request::any_strides
  bool takes_8_bit = false;
  bool quantizes = false;  // see Request::is_widened()
  bool promotes = false;   // see Request::promotes
  Fuses fuses;
  // Why it can't serve the request, or nothing.
  std::string (*refusal)(const Request&) = nullptr;
  // Those worth considering, within the request's workspace limit.
  std::vector<Variant> (*variants)(const Request&) = nullptr;
};

}  // namespace kiln::conv
