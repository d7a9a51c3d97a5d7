#include <algorithm>
#include <array>

#include "kiln/conv/problem.h"

namespace kiln::conv {
namespace {

constexpr std::array<std::string_view, 4> kPassNames = {"fwd", "dgrad", "wgrad", "bgrad"};
constexpr std::array<std::string_view, 10> kActivationNames = {
    "identity", "relu", "clipped_relu", "leaky_relu", "elu",
    "sigmoid",  "tanh", "gelu",         "silu",       "expression"};
constexpr std::array<std::string_view, 4> kPaddingNames = {"zeros", "reflect", "replicate",
                                                           "circular"};
constexpr std::array<std::string_view, 2> kPerNames = {"channel", "image"};
constexpr std::array<std::string_view, 3> kFilterScaleNames = {"none", "tensor", "channel"};
constexpr std::array<std::string_view, 3> kNormNames = {"rms", "layer", "l2"};

template <class Enum, std::size_t kCount>
std::optional<Enum> parse(const std::array<std::string_view, kCount>& names,
                          std::string_view name) {
  const auto* found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::string_view to_string(Pass pass) { return kPassNames.at(static_cast<std::size_t>(pass)); }

std::string_view to_string(Activation activation) {
  return kActivationNames.at(static_cast<std::size_t>(activation));
}

std::string_view to_string(Padding padding) {
  return kPaddingNames.at(static_cast<std::size_t>(padding));
}

std::string_view to_string(Per per) { return kPerNames.at(static_cast<std::size_t>(per)); }

std::string_view to_string(Norm norm) { return kNormNames.at(static_cast<std::size_t>(norm)); }

std::string_view to_string(FilterScale scale) {
  return kFilterScaleNames.at(static_cast<std::size_t>(scale));
}

std::optional<FilterScale> parse_filter_scale(std::string_view name) {
  return parse<FilterScale>(kFilterScaleNames, name);
}

std::optional<Padding> parse_padding(std::string_view name) {
  return parse<Padding>(kPaddingNames, name);
}

std::optional<Per> parse_per(std::string_view name) { return parse<Per>(kPerNames, name); }

std::optional<Norm> parse_norm(std::string_view name) { return parse<Norm>(kNormNames, name); }

std::optional<Pass> parse_pass(std::string_view name) { return parse<Pass>(kPassNames, name); }

std::optional<Activation> parse_activation(std::string_view name) {
  return parse<Activation>(kActivationNames, name);
}

double default_coefficient(Activation activation) {
  switch (activation) {
    case Activation::kClippedRelu: return 6;
    case Activation::kLeakyRelu: return 0.01;
    default: return 1;
  }
}

}  // namespace kiln::conv
