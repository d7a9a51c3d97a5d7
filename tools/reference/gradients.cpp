#include "reference/gradients.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "reference/host_element.h"
#include "reference/parallel.h"

namespace kiln::conv {
namespace {

DataType real_of(DataType type) { return type == DataType::kF64 ? type : DataType::kF32; }

std::int64_t place_in_vector(const Dims& index, Per per, std::int64_t channels) {
  return (per == Per::kImageAndChannel ? index[0] * channels : 0) + index[1];
}

// With one rounding to `real`.
double fused_multiply_add(DataType real, double a, double b, double c) {
  if (real == DataType::kF64) return std::fma(a, b, c);
  return std::fma(static_cast<float>(a), static_cast<float>(b), static_cast<float>(c));
}

// A sum of products, with the sum of their magnitudes, which bounds its error.
struct Tracked {
  long double value = 0, magnitude = 0;

  void add(long double factor, const Tracked& other) {
    value += factor * other.value;
    magnitude += std::abs(factor) * other.magnitude;
  }
  void add(long double term) { add(term, {1, 1}); }
};

// Of g, and of g * (raw - mean), in one channel.
struct ChannelSums {
  Tracked plain, centred;
};

// One for each element of kMean.
std::vector<ChannelSums> channel_sums(const Problem& problem, const ReferenceInputs& inputs,
                                      const void* output) {
  const Derivative& derivative = *problem.derivative;
  const Tensor tensor = output_of(problem);
  const Dims pixels = pixels_of(tensor.shape);
  const std::int64_t channels = tensor.shape[1];
  const bool has_norm = derivative.norm_groups > 0;
  const void* raw = has_norm ? inputs.need(kRaw) : nullptr;
  const void* mean = has_norm ? inputs.need(kMean) : nullptr;
  std::vector<ChannelSums> sums((derivative.per == Per::kChannel ? 1 : tensor.shape[0]) * channels);
  parallel_for(channels, 32, [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t position = 0; position < pixels.product(); ++position) {
      const Dims pixel = unravel(position, pixels);
      const std::int64_t first = offset_of(pixel, tensor.strides);
      const std::int64_t row = place_in_vector(pixel, derivative.per, channels);
      for (std::int64_t k = begin; k < end; ++k) {
        const std::int64_t offset = first + k * tensor.strides[1];
        const double g = load_element(tensor.type, output, offset);
        sums[row + k].plain.add(g);
        if (!has_norm) continue;
        sums[row + k].centred.add(g * (load_element(tensor.type, raw, offset) -
                                       load_element(real_of(tensor.type), mean, row + k)));
      }
    }
  });
  return sums;
}

// The norm's backward in one group of one set of statistics, which starts at `first` in kMean.
void add_group(const Problem& problem, const ReferenceInputs& inputs, std::int64_t first,
               std::span<ChannelSums> group, double pixels,
               std::map<OperandId, std::vector<Tracked>>& results) {
  const DataType real = real_of(problem.y.type);
  const std::int64_t width = std::ssize(group), channels = std::ssize(results[kNormBiasGradient]);
  const auto given = [&](OperandId id, std::int64_t i) {
    return load_element(real, inputs.need(id), first + i);
  };
  const auto weight = [&](std::int64_t i) {
    if (!problem.derivative->affine) return 1.0;
    return load_element(*problem.epilogue.vector_type, inputs.need(kNormWeight),
                        first % channels + i);
  };
  long double mean = 0, variance = 0;
  for (std::int64_t i = 0; i < width; ++i) mean += given(kMean, i);
  mean /= width;
  ChannelSums weighted;  // means over the group
  for (std::int64_t i = 0; i < width; ++i) {
    const long double shift = given(kMean, i) - mean;
    variance += (given(kVariance, i) + shift * shift) / width;
    group[i].centred.add(shift, group[i].plain);
    weighted.plain.add(weight(i) / pixels / static_cast<double>(width), group[i].plain);
    weighted.centred.add(weight(i) / pixels / static_cast<double>(width), group[i].centred);
  }
  const long double inverse = 1 / std::sqrt(variance + inputs.scalars.epsilon);
  for (std::int64_t i = 0; i < width; ++i) {
    const std::int64_t k = first % channels + i;
    Tracked p, q, r;
    p.add(inverse * weight(i));
    q.add(-inverse * inverse * inverse, weighted.centred);
    r.add(-inverse, weighted.plain);
    r.add(given(kMean, i) - mean, q);
    results[kNextP].push_back(p);
    results[kNextQ].push_back(q);
    results[kNextR].push_back(r);
    results[kNormBiasGradient][k].add(1, group[i].plain);
    results[kNormWeightGradient][k].add(inverse, group[i].centred);
    results[kBiasGradient][k].add(p.value, group[i].plain);
    results[kBiasGradient][k].add(pixels, r);
  }
}

}  // namespace

ReferenceDerivative::ReferenceDerivative(const Problem& problem, const ReferenceInputs& inputs)
    : derivative_(*problem.derivative),
      layout_(output_of(problem)),
      activation_(
          ActivationFunction::of(derivative_.activation, inputs.scalars.derivative_coefficient)) {
  if (derivative_.activation == Activation::kIdentity) return;
  given_ = inputs.need(derivative_.from_result ? kActivated : kRaw);
  if (!derivative_.a_and_b) return;
  a_ = inputs.need(kRawA);
  b_ = inputs.need(kRawB);
}

// A derivative may jump, so this is rounded as the forward pass's was.
double ReferenceDerivative::argument(const Dims& index) const {
  const double value = load_element(layout_.type, given_, offset_of(index, layout_.strides));
  if (!derivative_.a_and_b) return value;
  const DataType real = real_of(layout_.type);
  const std::int64_t at = place_in_vector(index, derivative_.per, layout_.shape[1]);
  return fused_multiply_add(real, load_element(real, a_, at), value, load_element(real, b_, at));
}

double ReferenceDerivative::slope_at(double v) const {
  const bool is_result = derivative_.from_result;
  const double coefficient = activation_.coefficient, y = is_result ? v : activation_(v);
  const double top = round_to(is_result ? layout_.type : real_of(layout_.type), coefficient);
  switch (activation_.kind) {
    case Activation::kRelu: return v <= 0 ? 0 : 1;
    case Activation::kClippedRelu: return v <= 0 || v >= top ? 0 : 1;
    case Activation::kLeakyRelu: return v > 0 ? 1 : coefficient;
    case Activation::kElu: return v <= 0 ? y + coefficient : 1;
    case Activation::kSigmoid: return y * (1 - y);
    case Activation::kTanh: return 1 - y * y;
    case Activation::kGelu:
      return std::erfc(-v / std::numbers::sqrt2) / 2 +
             v * std::exp(-v * v / 2) / std::sqrt(2 * std::numbers::pi);
    default: return y + (1 - y) / (1 + std::exp(-v));
  }
}

ReferenceValue ReferenceDerivative::operator()(const Dims& index,
                                               const ReferenceValue& gradient) const {
  constexpr double kSpecialFunctionUnitError = 1e-5;
  if (given_ == nullptr) return gradient;
  const DataType type = layout_.type;
  const Activation kind = activation_.kind;
  const double v = argument(index), slope = slope_at(v);
  if (slope == 0 && kind <= Activation::kClippedRelu) return {.norm = gradient.norm};
  if (kind <= Activation::kLeakyRelu && slope == 1) return gradient;

  const double stored = round_to(type, gradient.value);
  const double low = round_to(type, gradient.value - gradient.error);
  const double high = round_to(type, gradient.value + gradient.error);
  if (std::isnan(stored) || std::isnan(slope)) return {stored * slope, gradient.error};
  if (!std::isfinite(high - low)) return {gradient.value * slope, HUGE_VAL};
  ReferenceValue result{stored * slope, std::max(high - stored, stored - low) * std::abs(slope),
                        gradient.norm};
  if (!activation_.is_exact()) result.error += 4 * roundoff(type) * std::abs(result.value);
  double slope_error = activation_.function_error(v, type) * (1 + std::abs(v));
  if (size_of(type) == 2 && (kind == Activation::kSigmoid || kind == Activation::kSilu))
    slope_error += kSpecialFunctionUnitError * (1 + std::abs(v));
  if (kind > Activation::kLeakyRelu) result.error += slope_error * std::max(high, -low);
  return result;
}

std::map<OperandId, std::vector<ReferenceValue>> reference_gradient_sums(
    const Problem& problem, const ReferenceInputs& inputs, const void* output) {
  const Derivative& derivative = *problem.derivative;
  const Dims shape = output_of(problem).shape;
  const std::int64_t channels = shape[1];
  std::vector<ChannelSums> sums = channel_sums(problem, inputs, output);
  const double pixels = static_cast<double>(shape.product()) / static_cast<double>(sums.size());

  std::map<OperandId, std::vector<Tracked>> results;
  results[kBiasGradient].resize(channels);
  if (derivative.norm_groups > 0) {
    results[kNormWeightGradient].resize(channels);
    results[kNormBiasGradient].resize(channels);
    const std::int64_t width = channels / derivative.norm_groups;
    for (std::int64_t first = 0; first < std::ssize(sums); first += width)
      add_group(problem, inputs, first, std::span(sums).subspan(first, width), pixels, results);
  } else {
    for (std::int64_t i = 0; i < std::ssize(sums); ++i)
      results[kBiasGradient][i % channels].add(1, sums[i].plain);
  }

  // Kernels add short runs, whose errors grow as a random walk, and merge those in f64.
  const double roundoffs = 16 + 4 * std::sqrt(sums.empty() ? 0 : std::min(pixels, 4096.0));
  std::map<OperandId, std::vector<ReferenceValue>> bounded;
  for (const auto& [id, values] : results) {
    for (const auto& [value, magnitude] : values) {
      const double error = static_cast<double>(magnitude) * roundoffs * roundoff(problem.y.type);
      bounded[id].push_back(std::isfinite(error) ? ReferenceValue{static_cast<double>(value), error}
                                                 : kNotFinite);
    }
  }
  return bounded;
}

void write_raw_gradient(const Problem& problem, const ReferenceInputs& inputs, void* raw_gradient) {
  const bool is_x = problem.pass == Pass::kForward;
  const Tensor& layout = is_x ? problem.x : problem.y;
  const DataType type = layout.type, real = real_of(type);
  const void *g = inputs.need(is_x ? kX : kDy), *raw = inputs.need(kSourceRaw);
  const void *p = inputs.need(kSourceP), *q = inputs.need(kSourceQ), *r = inputs.need(kSourceR);
  const void* mean = inputs.need(kSourceMean);
  parallel_for(layout.shape.product(), 1 << 16, [&](std::int64_t position, std::int64_t end) {
    for (; position < end; ++position) {
      const Dims index = unravel(position, layout.shape);
      const std::int64_t offset = offset_of(index, layout.strides);
      const std::int64_t at = place_in_vector(index, problem.norm_backward->per, layout.shape[1]);
      const double centred = load_element(type, raw, offset) - load_element(real, mean, at);
      const double rest =
          fused_multiply_add(real, load_element(real, q, at), centred, load_element(real, r, at));
      store_element(
          type, raw_gradient, offset,
          fused_multiply_add(real, load_element(real, p, at), load_element(type, g, offset), rest));
    }
  });
}

}  // namespace kiln::conv
