#pragma once

#include "device/core/shape.h"

// What a kernel does around its convolution. Shared by host and device, and with the meanings that
// kiln/conv/fusion.h gives.
namespace kiln::device {

// In the order of conv::Activation.
enum class Activation {
  kIdentity,
  kRelu,
  kClippedRelu,
  kLeakyRelu,
  kElu,
  kSigmoid,
  kTanh,
  kGelu,
  kSilu,
  kExpression,
};

struct PrologueConfig {
  bool a = false;
  bool b = false;
  bool per_image = false;
  Activation activation = Activation::kIdentity;
  KILN_FIELDS(a, b, per_image, activation);
};

// In the order of conv::FilterScale.
enum class FilterScale { kNone, kTensor, kChannel };

struct EpilogueConfig {
  bool raw = false;  // store the accumulators as they are: partial results, or a copy
  bool bias = false;
  bool scale = false;
  bool residual = false;  // z is a tensor of its own, and so is likely to be read
  Activation activation = Activation::kIdentity;
  bool propagate_nan = true;
  bool residual_after_activation = false;
  // The rest are for 8-bit problems.
  bool divides = false;  // by the output's scale, which may be the host's alone
  bool source_scale = false;
  FilterScale filter_scale = FilterScale::kNone;
  bool residual_scale = false;
  bool output_scale = false;
  bool amax = false;
  KILN_FIELDS(raw, bias, scale, residual, activation, propagate_nan, residual_after_activation,
              divides, source_scale, filter_scale, residual_scale, output_scale, amax);
};

// In the order of conv::Norm.
enum class Norm { kRms, kLayer, kL2 };

struct ChannelNormConfig {
  Norm norm = Norm::kRms;
  bool weight = false;
  bool bias = false;
  Activation activation = Activation::kIdentity;
  bool in_place = false;
  KILN_FIELDS(norm, weight, bias, activation, in_place);
};

struct StatisticsConfig {
  bool per_image = false;
  int norm_groups = 0;
  bool affine = false;
  KILN_FIELDS(per_image, norm_groups, affine);
};

struct DerivativeConfig {
  Activation activation = Activation::kIdentity;
  bool from_result = false;
  bool a_and_b = false;
  bool per_image = false;
  int norm_groups = 0;
  bool affine = false;
  bool bias_gradient = false;
  KILN_FIELDS(activation, from_result, a_and_b, per_image, norm_groups, affine, bias_gradient);

  [[nodiscard]] KILN_CONSTEXPR bool multiplies() const {
    return activation != Activation::kIdentity;
  }
  [[nodiscard]] KILN_CONSTEXPR bool has_norm() const { return norm_groups > 0; }
  [[nodiscard]] KILN_CONSTEXPR bool sums() const { return has_norm() || bias_gradient; }
  [[nodiscard]] KILN_CONSTEXPR bool reads_raw() const {
    return has_norm() || (multiplies() && !from_result);
  }
  // Those that it reads beside the output.
  [[nodiscard]] KILN_CONSTEXPR int tensors() const {
    return (reads_raw() ? 1 : 0) + (from_result ? 1 : 0);
  }
};

struct NormBackwardConfig {
  bool per_image = false;
  KILN_FIELDS(per_image);
};

// A Layer has each of these members only if its request has that part.
template <class Layer>
constexpr bool kHasPrologue = requires { Layer::kPrologue; };
template <class Layer>
constexpr bool kHasChannelNorm = requires { Layer::kChannelNorm; };
template <class Layer>
constexpr bool kHasStatistics = requires { Layer::kStatistics; };
template <class Layer>
constexpr bool kHasDerivative = requires { Layer::kDerivative; };

}  // namespace kiln::device
