#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "kiln/operands.h"

// What a Problem can do around its convolution. Each part works with every problem, and runs inside
// the convolution's kernel where that is faster than a pass of its own.
//
// All the vectors here are packed. A norm's weight and bias have the epilogue's `vector_type`, and
// the others are f32, or f64 in an f64 problem.
namespace kiln::conv {

inline constexpr OperandId kPrologueA = 'p', kPrologueB = 'q';
inline constexpr OperandId kChannelNormWeight = 'g', kChannelNormBias = 'h', kNormalized = 'n';
inline constexpr OperandId kMean = 'm', kVariance = 'v';
inline constexpr OperandId kNormWeight = 'G', kNormBias = 'H', kNextA = 'P', kNextB = 'Q';
// Of a Derivative.
inline constexpr OperandId kRaw = 'u', kActivated = 'o', kRawA = 'c', kRawB = 'd';
inline constexpr OperandId kNormWeightGradient = 'E', kNormBiasGradient = 'F', kBiasGradient = 'D';
inline constexpr OperandId kNextP = 'I', kNextQ = 'J', kNextR = 'K';
// Of a NormBackward.
inline constexpr OperandId kSourceRaw = 'U', kSourceMean = 'M', kRawGradient = 'R';
inline constexpr OperandId kSourceP = 'i', kSourceQ = 'j', kSourceR = 'k';

enum class Activation : std::uint8_t {
  kIdentity,
  kRelu,
  kClippedRelu,  // min(max(v, 0), coefficient); 6 by default
  kLeakyRelu,    // v > 0 ? v : coefficient * v; 0.01 by default
  kElu,          // v > 0 ? v : coefficient * (exp(v) - 1); 1 by default
  kSigmoid,
  kTanh,
  kGelu,  // the exact form, with erf
  kSilu,
  kExpression,
};

// A vector's shape: (channels), or (N, channels).
enum class Per : std::uint8_t { kChannel, kImageAndChannel };

// The source becomes act(a * source + b), rounded to its type. The source is x, or dy in the data
// gradient. The bias gradient takes no prologue.
struct Prologue {
  bool a = false;  // reads kPrologueA; otherwise a is 1
  bool b = false;  // reads kPrologueB; otherwise b is 0
  Per per = Per::kChannel;
  Activation activation = Activation::kIdentity;
  // For kExpression, which replaces the whole formula: CUDA C++ in `x`, `a`, `b` and `coefficient`,
  // such as "x + b * sinf(a * x) * sinf(a * x)".
  std::string expression;
  bool operator==(const Prologue&) const = default;
};

enum class Norm : std::uint8_t {
  kRms,    // v / sqrt(mean(v^2) + epsilon)
  kLayer,  // (v - mean(v)) / sqrt(variance(v) + epsilon)
  kL2,     // v / max(sqrt(sum(v^2)), epsilon)
};

// act(norm(v) * weight[k] + bias[k]), where v is all the channels of a pixel of the output, as they
// are stored. It goes to kNormalized, which has the output's type, shape and strides.
struct ChannelNorm {
  Norm norm = Norm::kRms;
  bool weight = false;                            // reads kChannelNormWeight
  bool bias = false;                              // reads kChannelNormBias
  Activation activation = Activation::kIdentity;  // any but kExpression
  bool in_place = false;  // it replaces the output, and there is no kNormalized
  bool operator==(const ChannelNorm&) const = default;
};

// Writes kMean and kVariance (the biased one) of the output, as it is stored. They are
// deterministic, and stay accurate when the mean is far larger than the deviation.
struct Statistics {
  Per per = Per::kChannel;
  // If not zero, also writes kNextA and kNextB, in the same shape: the prologue that normalises the
  // output over this many groups of channels. With a group for each channel, that is batch norm or
  // instance norm, according to `per`.
  std::int64_t norm_groups = 0;
  bool affine = false;  // that norm reads kNormWeight and kNormBias, which are for each channel
  bool operator==(const Statistics&) const = default;
};

// The output is the gradient of act(a * raw + b), and is multiplied by the activation's derivative
// after its rounding. kRaw and kActivated have the output's type, shape and strides.
struct Derivative {
  Activation activation = Activation::kIdentity;  // any but kExpression
  // The activation's result, kActivated, gives the derivative, so a skip may have been added to its
  // argument. Not for GELU and SiLU.
  bool from_result = false;
  bool a_and_b = false;     // reads kRawA and kRawB; otherwise they are 1 and 0
  Per per = Per::kChannel;  // of those, and of the norm
  // If not zero, a and b normalised `raw` over this many groups. From the kMean and kVariance that
  // Statistics gave, it writes kNormWeightGradient and kNormBiasGradient, for each channel, and a
  // NormBackward's coefficients: kNextP, kNextQ and kNextR.
  std::int64_t norm_groups = 0;
  bool affine = false;  // that norm reads kNormWeight
  // Writes kBiasGradient: each channel's sum of the gradient of `raw`, or with no norm of the
  // output.
  bool bias_gradient = false;
  bool operator==(const Derivative&) const = default;
};

// Before all else, the incoming gradient g becomes p * g + q * (raw - mean) + r. It is dy, or x in
// the forward pass, which is a transposed layer's data gradient. The result also goes to
// kRawGradient, for the layer's other gradient. That and kSourceRaw have g's type, shape and
// strides.
struct NormBackward {
  Per per = Per::kChannel;  // of kSourceMean, kSourceP, kSourceQ and kSourceR
  bool operator==(const NormBackward&) const = default;
};

// "identity", "relu", "clipped_relu" and so on; "channel", "image"; "rms", "layer", "l2".
KILN_API std::string_view to_string(Activation activation);
KILN_API std::string_view to_string(Per per);
KILN_API std::string_view to_string(Norm norm);
KILN_API std::optional<Activation> parse_activation(std::string_view name);
KILN_API std::optional<Per> parse_per(std::string_view name);
KILN_API std::optional<Norm> parse_norm(std::string_view name);
KILN_API double default_coefficient(Activation activation);

}  // namespace kiln::conv
