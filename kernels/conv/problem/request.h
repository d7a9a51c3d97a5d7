#pragma once

#include <cstddef>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "conv/problem/element.h"
#include "device/core/params.h"
#include "kiln/conv/problem.h"
#include "kiln/device.h"
#include "kiln/launch.h"

namespace kiln::conv {

using device::ceil_div;
using device::i64;
using device::round_up;

// Stands for the workspace where an operand's id is expected.
inline constexpr OperandId kWorkspace = -1;
// A workspace may have any address, so a plan asks for room to align it.
inline constexpr std::size_t kWorkspaceAlignment = 256;
// The widest access of any kernel, and what TMA demands.
inline constexpr int kVectorBytes = 16;

struct Operand {
  OperandId id = 0;
  BufferView view;
  std::size_t offset = 0;  // in the workspace
};

struct ProloguePart {
  device::PrologueConfig config;
  std::string expression;
  std::optional<Operand> a, b;
};

struct ChannelNormPart {
  device::ChannelNormConfig config;
  std::optional<Operand> weight, bias;
  std::optional<Operand> normalized;  // none if it is in place
};

struct StatisticsPart {
  device::StatisticsConfig config;
  Operand mean, variance;
  std::optional<Operand> weight, bias, next_a, next_b;
};

struct DerivativePart {
  device::DerivativeConfig config;
  std::optional<Operand> raw, activated, a, b, mean, variance, weight;
  std::optional<Operand> norm_weight_gradient, norm_bias_gradient, p, q, r, bias_gradient;
};

struct NormBackwardPart {
  device::NormBackwardConfig config;
  Operand raw, mean, p, q, r;
  Operand raw_gradient;
};

// The epilogue's config says which of them a kernel takes.
struct ScalesPart {
  std::optional<Operand> source, filter, residual, output, amax;
};

// A convolution or a pair, and all else that an algorithm's choices may depend on.
struct Request {
  device::Shape shape;
  device::EpilogueConfig epilogue;
  std::string expression;
  DataType type = DataType::kF16;  // of the inputs, but see Element::filter
  DataType vector_type = DataType::kF16;
  bool tf32 = false;
  // The inputs are parts of f32 values; device/core/parts.h has a filter gradient's layout. Tensor
  // cores truncate as they add, so they make only short runs of a sum, which ordinary cores add.
  bool promotes = false;

  std::optional<Operand> x, w, y, z, bias, scale;  // what the pass reads
  Operand out;                                     // of a pair: the second's

  ScalesPart scales;
  std::optional<ProloguePart> prologue;
  std::optional<ChannelNormPart> channel_norm;  // of `out`, as the statistics are
  std::optional<StatisticsPart> statistics;
  std::optional<DerivativePart> derivative;
  std::optional<NormBackwardPart> norm_backward;
  // A rewrite has already decided against a pass of its own for the prologue or the resampling.
  bool keeps_source = false;

  // Of a pair. Use second_half(), which has this request's options.
  std::shared_ptr<const Request> second;
  bool is_second = false;  // it takes the second's scalars

  DeviceInfo device;
  bool aligned = true;  // every tensor starts on a multiple of kVectorBytes
  bool runtime_shapes = false;
  // With run-time shapes and no alignment: the kernel may depend on no stride or size at all.
  bool any_strides = false;
  bool contain_nan = false;
  std::size_t workspace_offset = 0;  // what comes before is taken
  std::size_t workspace_limit = std::numeric_limits<std::size_t>::max();

  [[nodiscard]] const Element& element() const { return element_of(type); }
  [[nodiscard]] int element_bytes() const { return static_cast<int>(size_of(type)); }
  [[nodiscard]] bool is_8_bit() const { return size_of(type) == 1; }
  // Whether it has an 8-bit problem's scales and output, but inputs of another type.
  [[nodiscard]] bool is_widened() const {
    return !is_8_bit() && (epilogue.divides || out.view.type == DataType::kI32);
  }
  // The type of the epilogue's arithmetic, and of the prologue's and the statistics' vectors.
  [[nodiscard]] DataType real_type() const {
    return type == DataType::kF64 ? DataType::kF64 : DataType::kF32;
  }
  [[nodiscard]] bool is_fprop() const {
    return shape.pass == device::Pass::kForward || shape.pass == device::Pass::kBackwardData;
  }

  // Whether statistics or a derivative add up the output's pixels, and each image's apart.
  [[nodiscard]] bool sums_pixels() const {
    return statistics || (derivative && derivative->config.sums());
  }
  [[nodiscard]] bool sums_each_image() const {
    return statistics ? statistics->config.per_image
                      : sums_pixels() && derivative->config.per_image;
  }

  // What has to come from or go to device memory.
  [[nodiscard]] double bytes_moved() const;
  // What the caller gives to be read.
  [[nodiscard]] std::vector<Operand> inputs() const;
  // What the caller gives to be written, `out` first.
  [[nodiscard]] std::vector<Operand> outputs() const;
  // The same request, with the first `bytes` of its free workspace taken.
  [[nodiscard]] Request after_scratch(std::size_t bytes) const;
  // A buffer at the start of the free workspace.
  [[nodiscard]] Operand scratch(std::string_view name, DataType type, const Dims& shape) const;

  // A pair as two convolutions that meet in the workspace, and what that takes of it.
  [[nodiscard]] Request first_half() const;
  [[nodiscard]] Request second_half() const;
  [[nodiscard]] std::size_t middle_bytes() const;
  // The request whose output is stored.
  [[nodiscard]] Request last() const { return second ? second_half() : *this; }
};

// The stride of an axis of size 1 means nothing, so it gets the one that keeps the tensor regular.
// Algorithms count on that.
device::Strides regular(const device::Strides& given, i64 outer, i64 channels,
                        const i64 (&pixels)[device::kAxes]);

// `problem` is validated.
Request make_request(const Problem& problem, const DeviceInfo& device);

}  // namespace kiln::conv
