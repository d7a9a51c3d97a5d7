#include "reference/norms.h"

#include <algorithm>
#include <cmath>

#include "reference/host_element.h"
#include "reference/parallel.h"

namespace kiln::conv {
namespace {

// A norm's weight or bias.
std::vector<double> channel_vector(const Problem& problem, const ReferenceInputs& inputs,
                                   bool given, OperandId id, double absent) {
  const Epilogue& last = problem.second ? problem.second->epilogue : problem.epilogue;
  std::vector<double> values(output_of(problem).shape[1], absent);
  for (std::int64_t k = 0; given && k < std::ssize(values); ++k)
    values[k] = load_element(*last.vector_type, inputs.need(id), k);
  return values;
}

// How many roundoffs a sum of like-signed terms gathers in any order. Its errors add as a random
// walk, and this is over ten of its deviations.
double roundoffs_of_sum(double terms) { return 8 + 4 * std::sqrt(terms); }

// Of some values of the output.
struct Population {
  long double count = 0, mean = 0, deviations = 0;
  double low = HUGE_VAL, high = -HUGE_VAL;

  void merge(const Population& other) {
    const long double step = other.mean - mean, share = other.count / (count + other.count);
    deviations += other.deviations + step * step * share * count;
    mean += step * share;
    count += other.count;
    low = std::min(low, other.low);
    high = std::max(high, other.high);
  }
};

Population population_of(const Tensor& tensor, const void* data, std::int64_t first,
                         std::span<const std::int64_t> offsets) {
  Population result{.count = static_cast<long double>(offsets.size())};
  for (const std::int64_t offset : offsets) {
    const double value = load_element(tensor.type, data, first + offset);
    result.mean += value;
    result.low = std::min(result.low, value);
    result.high = std::max(result.high, value);
  }
  result.mean /= result.count;
  for (const std::int64_t offset : offsets) {
    const long double distance = load_element(tensor.type, data, first + offset) - result.mean;
    result.deviations += distance * distance;
  }
  return result;
}

// One for each element of kMean.
std::vector<Population> populations(const Tensor& tensor, const void* data, Per per) {
  constexpr std::int64_t kRun = 512;  // pixels whose channels stay in the cache together
  const Dims pixels = pixels_of(tensor.shape);
  const std::int64_t channels = tensor.shape[1];
  const std::int64_t rows = per == Per::kChannel ? 1 : tensor.shape[0];
  if (rows == 0) return {};
  const std::int64_t each = pixels.product() / rows, runs = (each + kRun - 1) / kRun;
  std::vector<Population> parts(rows * runs * channels);
  parallel_for(rows * runs, 16, [&](std::int64_t part, std::int64_t end) {
    for (; part < end; ++part) {
      std::vector<std::int64_t> offsets;
      for (std::int64_t at = part % runs * kRun; at < each && std::ssize(offsets) < kRun; ++at)
        offsets.push_back(offset_of(unravel(part / runs * each + at, pixels), tensor.strides));
      for (std::int64_t k = 0; k < channels; ++k)
        parts[part * channels + k] = population_of(tensor, data, k * tensor.strides[1], offsets);
    }
  });
  std::vector<Population> all(rows * channels);
  for (std::int64_t i = 0; i < std::ssize(parts); ++i)
    all[i / channels / runs * channels + i % channels].merge(parts[i]);
  return all;
}

// Kernels add up distances from one of the values, a few thousand at a time, and merge the means of
// those in a tree. Only the merging sees the size of the mean, so the variance's error grows with
// mean * deviation, and never with mean^2 as that of plain sums of squares does.
std::pair<ReferenceValue, ReferenceValue> mean_and_variance(const Population& values,
                                                            DataType type) {
  constexpr double kLongestRun = 4096;
  const auto count = static_cast<double>(values.count), mean = static_cast<double>(values.mean);
  const auto variance = static_cast<double>(values.deviations / values.count);
  if (!std::isfinite(variance)) return {kNotFinite, kNotFinite};
  const double reach = std::max(values.high - mean, mean - values.low);
  const double summing = roundoffs_of_sum(std::min(count, kLongestRun)) * roundoff(type);
  const double merging = (4 + std::log2(count)) * roundoff(type) * std::abs(mean);
  return {{mean, merging + summing * reach},
          {variance,
           merging * (2 * std::sqrt(variance) + merging) + summing * (variance + reach * reach)}};
}

ReferenceValue inverse_deviation(const ReferenceValue& variance, double epsilon, DataType type) {
  const double value = 1 / std::sqrt(variance.value + epsilon);
  if (!std::isfinite(value)) return kNotFinite;
  const double most = 1 / std::sqrt(std::max(variance.value - variance.error, 0.0) + epsilon);
  const double least = 1 / std::sqrt(variance.value + variance.error + epsilon);
  return {value, std::max(most - value, value - least) + 8 * roundoff(type) * value};
}

}  // namespace

ReferenceChannelNorm::ReferenceChannelNorm(const Problem& problem, const ReferenceInputs& inputs)
    : norm_(problem.channel_norm->norm),
      type_(output_of(problem).type),
      epsilon_(inputs.scalars.epsilon),
      activation_(ActivationFunction::of(problem.channel_norm->activation,
                                         inputs.scalars.norm_coefficient)),
      weight_(channel_vector(problem, inputs, problem.channel_norm->weight, kChannelNormWeight, 1)),
      bias_(channel_vector(problem, inputs, problem.channel_norm->bias, kChannelNormBias, 0)) {}

void ReferenceChannelNorm::apply(std::span<ReferenceValue> pixel) const {
  const auto channels = static_cast<double>(pixel.size());
  const double summing = roundoffs_of_sum(channels) * roundoff(type_);
  double mean = 0, mean_error = 0;
  for (ReferenceValue& v : pixel) {
    const double stored = round_to(type_, v.value);
    v = {stored, v.error == 0 ? 0
                              : std::max(round_to(type_, v.value + v.error) - stored,
                                         stored - round_to(type_, v.value - v.error))};
    if (norm_ != Norm::kLayer) continue;
    mean += stored / channels;
    mean_error += (v.error + summing * std::abs(stored)) / channels;
  }

  double squares = 0, squared_errors = 0;
  for (const ReferenceValue& v : pixel) {
    squares += (v.value - mean) * (v.value - mean);
    squared_errors += (v.error + mean_error) * (v.error + mean_error);
  }
  const bool is_l2 = norm_ == Norm::kL2;
  const double divisor =
      is_l2 ? std::max(std::sqrt(squares), epsilon_) : std::sqrt(squares / channels + epsilon_);
  // By the triangle inequality, a norm moves no more than the norm of what moves it.
  const double divisor_error = std::sqrt(squared_errors / (is_l2 ? 1 : channels));
  const double least = std::max(divisor - divisor_error, is_l2 ? epsilon_ : std::sqrt(epsilon_));

  for (std::size_t k = 0; k < pixel.size(); ++k) {
    const double unit = (pixel[k].value - mean) / divisor;
    const double error = (pixel[k].error + mean_error + std::abs(unit) * divisor_error) / least;
    const double scaled = unit * weight_[k];
    pixel[k] = activation_.bounded(
        {scaled + bias_[k], (std::isfinite(divisor) ? std::abs(weight_[k]) * error : 0) +
                                summing * std::abs(scaled) +
                                2 * roundoff(type_) * std::abs(bias_[k])},
        type_);
  }
}

std::vector<ReferenceValue> ReferenceChannelNorm::at(const Tensor& layout, const void* output,
                                                     const Dims& pixel) const {
  const std::int64_t first = offset_of(pixel, layout.strides);
  std::vector<ReferenceValue> values(layout.shape[1]);
  for (std::int64_t k = 0; k < layout.shape[1]; ++k)
    values[k].value = load_element(type_, output, first + k * layout.strides[1]);
  apply(values);
  return values;
}

void ReferenceChannelNorm::write(const Tensor& layout, const void* output, void* normalized) const {
  const Dims pixels = pixels_of(layout.shape);
  parallel_for(pixels.product(), 256, [&](std::int64_t position, std::int64_t end) {
    for (; position < end; ++position) {
      Dims index = unravel(position, pixels);
      for (const ReferenceValue& v : at(layout, output, index)) {
        store_element(type_, normalized, offset_of(index, layout.strides), v.value);
        ++index[1];
      }
    }
  });
}

std::map<OperandId, std::vector<ReferenceValue>> reference_statistics(const Problem& problem,
                                                                      const ReferenceInputs& inputs,
                                                                      const void* output,
                                                                      const void* next_a) {
  const Statistics& statistics = *problem.statistics;
  const Tensor tensor = output_of(problem);
  const DataType real = tensor.type == DataType::kF64 ? DataType::kF64 : DataType::kF32;
  const std::vector<Population> all = populations(tensor, output, statistics.per);
  std::map<OperandId, std::vector<ReferenceValue>> result;
  for (const Population& values : all) {
    const auto [mean, variance] = mean_and_variance(values, real);
    result[kMean].push_back(mean);
    result[kVariance].push_back(variance);
  }
  if (statistics.norm_groups == 0) return result;

  const auto weight = channel_vector(problem, inputs, statistics.affine, kNormWeight, 1);
  const auto bias = channel_vector(problem, inputs, statistics.affine, kNormBias, 0);
  const std::int64_t channels = tensor.shape[1], width = channels / statistics.norm_groups;
  for (std::int64_t first = 0; first < std::ssize(all); first += width) {
    Population group;
    for (const Population& values : std::span(all).subspan(first, width)) group.merge(values);
    const auto [mean, variance] = mean_and_variance(group, real);
    const ReferenceValue inverse = inverse_deviation(variance, inputs.scalars.epsilon, real);
    for (std::int64_t i = first; i < first + width; ++i) {
      const double gain = weight[i % channels], shift = bias[i % channels];
      const double a = next_a != nullptr ? load_element(real, next_a, i) : gain * inverse.value;
      const double rounding = 4 * roundoff(real) * (std::abs(mean.value * a) + std::abs(shift));
      const bool finite = std::isfinite(inverse.value);
      result[kNextA].push_back(
          finite ? ReferenceValue{gain * inverse.value, std::abs(gain) * inverse.error}
                 : kNotFinite);
      result[kNextB].push_back(
          finite ? ReferenceValue{shift - mean.value * a, std::abs(a) * mean.error + rounding}
                 : kNotFinite);
    }
  }
  return result;
}

}  // namespace kiln::conv
