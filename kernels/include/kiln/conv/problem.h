#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/conv/fusion.h"
#include "kiln/conv/quantization.h"
#include "kiln/operands.h"
#include "kiln/types.h"

namespace kiln::conv {

enum class Pass : std::uint8_t {
  kForward,         // y from x and w
  kBackwardData,    // dx from dy and w; this is also transposed convolution
  kBackwardFilter,  // dw from x and dy
  kBackwardBias,    // dbias from dy
};

// A gradient has the id, shape and strides of the tensor that it is the gradient of.
inline constexpr OperandId kX = 'x', kDx = kX;
inline constexpr OperandId kW = 'w', kDw = kW;
inline constexpr OperandId kY = 'y', kDy = kY;
inline constexpr OperandId kBias = 'b', kDbias = kBias;
inline constexpr OperandId kScale = 's';
inline constexpr OperandId kZ = 'z';
// The operands of Problem::second. Its output is kY.
inline constexpr OperandId kW1 = 'W', kBias1 = 'B', kScale1 = 'S', kZ1 = 'Z';

enum class Layout : std::uint8_t { kChannelsFirst, kChannelsLast };

// Axes are (N, C, spatial...) or (K, C / groups, filter...) whatever the strides, as in PyTorch.
struct KILN_API Tensor {
  DataType type = DataType::kF16;
  Dims shape;
  Dims strides;  // in elements, none negative; empty means packed channels-first

  static Tensor packed(DataType type, const Dims& shape, Layout layout);
  // From the first element to the end of the last; zero if there is none.
  [[nodiscard]] std::int64_t span_bytes() const;
  bool operator==(const Tensor&) const = default;
};

// What lies past the edge of x, as in PyTorch's padding_mode.
enum class Padding : std::uint8_t {
  kZeros,
  kReflect,    // a mirror image without the edge itself, so less padding than the size
  kReplicate,  // the edge, repeated
  kCircular,   // the far side, so no more padding than the size
};

// x passes through the prologue, is upsampled, is padded, and then meets the filter.
// Each list has a value for each spatial axis, or one for all of them, or none for the default.
struct Window {
  Dims stride;    // 1
  Dims pad_low;   // 0
  Dims pad_high;  // pad_low
  Dims dilation;  // 1
  std::int64_t groups = 1;
  bool flip = false;  // true convolution, not cross-correlation
  Padding padding = Padding::kZeros;
  Dims upsample;  // 1; how often each pixel of x is repeated
  bool operator==(const Window&) const = default;
};

// out = act(alpha * scale[k] * sum + beta * z + gamma * bias[k]), rounded once, where k is the
// output's channel. With no residual, z is the old output. With beta = 0, z is never read.
// The filter and bias gradients take alpha and beta only.
struct Epilogue {
  bool bias = false;
  bool scale = false;
  // The type of bias, scale and dbias, which are packed: the output's by default, or f32.
  // With an 8-bit output it is f32.
  std::optional<DataType> vector_type;
  // Has the output's type and shape. It may be the output itself, with the same strides.
  std::optional<Tensor> residual;
  Activation activation = Activation::kIdentity;
  // When false, ReLU and clipped ReLU turn NaN into 0, and the others treat it as 0.
  bool propagate_nan = true;
  // For kExpression: CUDA C++ in `v` and `coefficient`, such as "v * tanhf(log1pf(expf(v)))".
  std::string expression;
  // out = act(alpha * scale[k] * sum + gamma * bias[k]) + beta * z instead.
  bool residual_after_activation = false;
  bool operator==(const Epilogue&) const = default;
};

// NVIDIA_TF32_OVERRIDE=0 in the environment makes every problem strict.
enum class MathMode : std::uint8_t { kStrict, kAllowTf32 };

// A forward convolution of the first one's result, which is rounded to its type in between.
struct SecondConvolution {
  Tensor w;
  Tensor y;
  Window window;
  Epilogue epilogue;
  bool operator==(const SecondConvolution&) const = default;
};

// x, w and y have one type (f16, bf16, f32 or f64), but dw may be f32 beside 16-bit x and dy.
// The bias gradient needs y alone.
//
// The forward pass and the data gradient also take 8-bit inputs: a source of e4m3 or e5m2 with w of
// e4m3, or both of i8. Their output is f32, f16, bf16, e4m3, i8, or for i8 the bare sum in i32.
struct Problem {
  Pass pass = Pass::kForward;
  Tensor x;
  Tensor w;
  Tensor y;  // with `second`, the tensor in between, whose strides are ignored
  Window window;
  Epilogue epilogue;
  MathMode math = MathMode::kStrict;
  std::optional<SecondConvolution> second;
  std::optional<Prologue> prologue;
  // These two are of the forward pass's or the data gradient's output; in a pair, of the second's.
  std::optional<ChannelNorm> channel_norm;
  std::optional<Statistics> statistics;
  // These two are not for pairs, and the first excludes the two above.
  std::optional<Derivative> derivative;
  std::optional<NormBackward> norm_backward;
  Quantization quantization;  // only with 8-bit inputs
  bool operator==(const Problem&) const = default;
};

// They are given at each execution, and never cause a compile.
struct Scalars {
  double alpha = 1;
  std::optional<double> beta;  // 1 with a residual, else 0
  double gamma = 1;
  // Of the epilogue's, the prologue's and the channel norm's activation. See Activation.
  std::optional<double> coefficient;
  std::optional<double> prologue_coefficient;
  std::optional<double> norm_coefficient;
  double epsilon = 1e-5;  // of the channel norm, and of the statistics' or the derivative's norm
  std::optional<double> derivative_coefficient;
  double output_scale = 1;  // only with 8-bit inputs; see Quantization
};

struct OperandInfo {
  OperandId id = 0;
  std::string_view name;  // as in messages: "x", "dy", "bias", "next_a"
  Role role = Role::kInput;
  Tensor tensor;
};

// The shape of y.
KILN_API Dims output_shape(const Dims& x, const Dims& w, const Window& window);
// The shape of x for a transposed convolution of `y`.
KILN_API Dims transposed_shape(const Dims& y, const Dims& w, const Window& window,
                               const Dims& output_padding = {});

// The problem with every default spelt out. Throws an Error with the field and its values if the
// problem is invalid.
KILN_API Problem validated(Problem problem);

// Every operand that an execution takes, the main output first. Throws as validated() does.
KILN_API std::vector<OperandInfo> operands_of(const Problem& problem);

// One line that holds every field: equal for equal validated problems, and for no others.
KILN_API std::string describe(const Problem& problem);

// "fwd", "dgrad", "wgrad", "bgrad"; "zeros", "reflect", "replicate", "circular".
KILN_API std::string_view to_string(Pass pass);
KILN_API std::string_view to_string(Padding padding);
KILN_API std::optional<Pass> parse_pass(std::string_view name);
KILN_API std::optional<Padding> parse_padding(std::string_view name);

}  // namespace kiln::conv
