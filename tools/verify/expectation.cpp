#include "verify/expectation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>
#include <numeric>
#include <set>

#include "reference/gradients.h"
#include "reference/host_element.h"
#include "reference/norms.h"
#include "reference/parallel.h"
#include "reference/quantization.h"

namespace kiln::tools {
namespace {

// Beside each output's own bound, and as shares of the largest: the rounding errors of a transform,
// a product and the inverse, for blocks of up to 2^16.
constexpr double kNormwiseError = 64 * 0x1p-24;
constexpr double kNormwiseMeanError = 2e-6;

bool admits(DataType type, double value, double error, double got) {
  if (std::isnan(value) && std::isnan(got)) return true;
  // Rounding is monotonic, so this is exactly what a kernel within the error can give.
  const double low = conv::round_to(type, value - error);
  const double high = error == 0 ? low : conv::round_to(type, value + error);
  if (low <= got && got <= high) return true;
  // A value that may have overflowed on its way has no bound, and kNotFinite is of either kind.
  return !std::isfinite(error) && (std::isfinite(value) || !std::isfinite(got));
}

class Tally {
 public:
  explicit Tally(const HostTensor& actual) : actual_(actual) {}

  void add(const Dims& index, const conv::ReferenceValue& expected) {
    const DataType type = actual_.layout().type;
    const double got = actual_.at(index);
    const double error = expected.error;
    ++verdict_.checked;
    verdict_.exact = verdict_.exact && error == 0;
    const auto& other = expected.with_padding;
    if (other && admits(type, other->value, other->error, got)) return;
    if (std::isfinite(got) && std::isfinite(expected.value)) {
      const double value = std::clamp(expected.value, lowest_, highest_);
      errors_ += (got - value) * (got - value);
      squares_ += value * value;
    }
    if (admits(type, expected.value, error, got)) return;
    if (!std::isfinite(got)) errors_ = HUGE_VAL;
    if (verdict_.wrong++ > 0) return;
    verdict_.first_wrong = fmt::format("[{}] is {:.9g}, not {:.9g}", fmt::join(index, ", "), got,
                                       conv::round_to(type, expected.value));
    if (error != 0) verdict_.first_wrong += fmt::format(" within {:.2g}", error);
  }

  [[nodiscard]] double mean_error() const {
    return std::sqrt(errors_ / static_cast<double>(std::max<std::int64_t>(verdict_.checked, 1)));
  }

  [[nodiscard]] Verdict verdict() const {
    Verdict verdict = verdict_;
    verdict.relative_error = std::sqrt(squares_ > 0 ? errors_ / squares_ : errors_);
    return verdict;
  }

 private:
  const HostTensor& actual_;
  // Where the type saturates.
  double lowest_ = conv::round_to(actual_.layout().type, -HUGE_VAL);
  double highest_ = conv::round_to(actual_.layout().type, HUGE_VAL);
  Verdict verdict_;
  double errors_ = 0;
  double squares_ = 0;
};

bool is_nan(conv::Half value) { return (value.bits & 0x7fff) > 0x7c00; }
bool is_nan(conv::BFloat16 value) { return (value.bits & 0x7fff) > 0x7f80; }
bool is_nan(conv::E4M3 value) { return (value.bits & 0x7f) == 0x7f; }
bool is_nan(conv::E5M2 value) { return (value.bits & 0x7f) > 0x7c; }
bool is_nan(double value) { return std::isnan(value); }

// The index of the element at `offset` of an output, or nothing if that is a gap.
std::optional<Dims> index_at(const conv::Tensor& layout, std::int64_t offset) {
  std::vector<std::size_t> axes(layout.shape.size());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, std::greater(), [&](std::size_t axis) { return layout.strides[axis]; });
  Dims index = Dims::filled(axes.size(), 0);
  for (const std::size_t axis : axes) {
    if (layout.shape[axis] == 1) continue;
    index[axis] = std::min(offset / layout.strides[axis], layout.shape[axis] - 1);
    offset -= index[axis] * layout.strides[axis];
  }
  return offset == 0 ? std::optional(index) : std::nullopt;
}

// Some of the elements that hold NaN, found in the order of memory for speed.
std::vector<Dims> find_nans(const HostTensor& tensor) {
  constexpr std::size_t kMost = 256;
  std::mutex mutex;
  std::set<std::int64_t> offsets;
  conv::with_element(tensor.layout().type, [&]<class Element>(Element) {
    const auto* elements = reinterpret_cast<const Element*>(tensor.data());
    const auto count = static_cast<std::int64_t>(tensor.bytes() / sizeof(Element));
    conv::parallel_for(count, 1 << 21, [&](std::int64_t begin, std::int64_t end) {
      std::vector<std::int64_t> found;
      for (std::int64_t i = begin; i < end && found.size() < kMost; ++i) {
        if (is_nan(elements[i]) && index_at(tensor.layout(), i)) found.push_back(i);
      }
      const std::scoped_lock lock(mutex);
      offsets.insert(found.begin(), found.end());
    });
  });
  std::vector<Dims> indices;
  for (const std::int64_t offset : offsets) {
    if (indices.size() < kMost) indices.push_back(*index_at(tensor.layout(), offset));
  }
  return indices;
}

std::string check_gaps(const HostTensor& tensor) {
  if (tensor.dense()) return {};
  const conv::Tensor& layout = tensor.layout();
  const std::size_t width = size_of(layout.type);
  std::vector<std::byte> rest(tensor.data(), tensor.data() + tensor.bytes());
  for (std::int64_t position = 0; position < layout.shape.product(); ++position) {
    const std::int64_t offset =
        conv::offset_of(conv::unravel(position, layout.shape), layout.strides);
    std::memset(&rest[offset * width], kPoison, width);
  }
  const auto found =
      std::ranges::find_if(rest, [](std::byte b) { return b != std::byte{kPoison}; });
  if (found == rest.end()) return {};
  return fmt::format("wrote between the output's elements, at byte {}", found - rest.begin());
}

// Enough whole pixels for kSamples elements, as the indices of their first channels.
std::vector<Dims> sample_pixels(const Dims& shape) {
  constexpr std::int64_t kLeast = 48;
  return sample_indices(conv::pixels_of(shape), std::max(kLeast, Expectation::kSamples / shape[1]));
}

Verdict check_normalized(const HostData& data, const HostTensor& output, const HostTensor& actual) {
  constexpr std::int64_t kMostElements = 1 << 22;
  const conv::ReferenceChannelNorm norm(data.call.problem, data.reference_inputs());
  const conv::Tensor& layout = output.layout();
  Tally tally(actual);
  const auto add_pixel = [&](Dims index) {
    index[1] = 0;
    for (const conv::ReferenceValue& value : norm.at(layout, output.data(), index)) {
      tally.add(index, value);
      ++index[1];
    }
  };
  const Dims pixels = conv::pixels_of(layout.shape);
  if (layout.shape.product() <= kMostElements) {
    for (std::int64_t i = 0; i < pixels.product(); ++i) add_pixel(conv::unravel(i, pixels));
  } else {
    std::ranges::for_each(sample_indices(pixels, Expectation::kSamples), add_pixel);
    std::ranges::for_each(find_nans(actual), add_pixel);
  }
  Verdict verdict = tally.verdict();
  verdict.damage = check_gaps(actual);
  return verdict;
}

Verdict check_raw_gradient(const HostData& data, const HostTensor& actual) {
  const conv::Tensor& layout = actual.layout();
  HostTensor expected(layout);
  write_raw_gradient(data.call.problem, data.reference_inputs(), expected.data());
  Tally tally(actual);
  for (std::int64_t i = 0; i < layout.shape.product(); ++i) {
    const Dims index = conv::unravel(i, layout.shape);
    tally.add(index, {expected.at(index)});
  }
  Verdict verdict = tally.verdict();
  verdict.damage = check_gaps(actual);
  return verdict;
}

Verdict check_vector(const HostTensor& actual, std::span<const conv::ReferenceValue> values) {
  Tally tally(actual);
  for (std::int64_t i = 0; i < std::ssize(values); ++i)
    tally.add(conv::unravel(i, actual.layout().shape), values[i]);
  return tally.verdict();
}

// The least and the greatest element that is a number, or 0 if that lies beyond.
std::pair<double, double> range_of(const HostTensor& tensor) {
  const conv::Tensor& layout = tensor.layout();
  const bool dense = tensor.dense();
  std::pair<double, double> range;
  for (std::int64_t i = 0, count = layout.shape.product(); i < count; ++i) {
    const double value = dense ? conv::load_element(layout.type, tensor.data(), i)
                               : tensor.at(conv::unravel(i, layout.shape));
    range = {std::min(range.first, value), std::max(range.second, value)};
  }
  return range;
}

// The relative error stays that of the main output.
void include(Verdict& whole, std::string_view name, const Verdict& part) {
  if (whole.wrong == 0 && part.wrong > 0) whole.first_wrong = std::string(name) + part.first_wrong;
  if (whole.damage.empty() && !part.damage.empty())
    whole.damage = fmt::format("{}: {}", name, part.damage);
  whole.checked += part.checked;
  whole.wrong += part.wrong;
  whole.exact = whole.exact && part.exact;
}

bool normalizes_in_place(const conv::Problem& problem) {
  return problem.channel_norm && problem.channel_norm->in_place;
}

}  // namespace

std::string Verdict::describe() const {
  if (ok()) {
    return exact ? fmt::format("{} outputs equal the reference", checked)
                 : fmt::format("{} outputs match the reference, relative error {:.1e}", checked,
                               relative_error);
  }
  if (wrong == 0) return damage;
  return fmt::format("{} of {} checked outputs are wrong: {}{}{}", wrong, checked, first_wrong,
                     damage.empty() ? "" : "; ", damage);
}

std::vector<Dims> sample_indices(const Dims& shape, std::int64_t count) {
  std::set<std::int64_t> positions;
  const Dims strides = conv::Tensor::packed({}, shape, conv::Layout::kChannelsFirst).strides;
  for (std::uint64_t draw = 0; std::ssize(positions) < std::min(count, shape.product()); ++draw) {
    Dims index = shape;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const std::uint64_t bits = mix(draw * Dims::kMaxRank + axis);
      const std::int64_t last = shape[axis] - 1;
      const std::int64_t depth = std::min<std::int64_t>((bits & 6) == 0 ? 1 : 0, last);
      if (draw < 1U << shape.size()) {
        index[axis] = (draw >> axis & 1) != 0 ? last : 0;
      } else if (draw % 2 == 0 && ((bits & 24) == 0 || draw / 2 % shape.size() == axis)) {
        index[axis] = (bits & 1) != 0 ? last - depth : depth;
      } else {
        index[axis] = static_cast<std::int64_t>(bits >> 8) % shape[axis];
      }
    }
    positions.insert(conv::offset_of(index, strides));
  }
  std::vector<Dims> indices;
  indices.reserve(positions.size());
  for (const std::int64_t position : positions) indices.push_back(conv::unravel(position, shape));
  return indices;
}

Expectation::Expectation(const HostData& data, double budget)
    : data_(&data),
      reference_(data.reference()),
      sums_show_(data.call.problem.math == conv::MathMode::kStrict &&
                 data.call.problem.epilogue.activation <= conv::Activation::kLeakyRelu) {
  // An output's epilogue and comparison cost about as much as this many multiply-adds.
  constexpr double kCostOfOutput = 64;
  const Dims shape = conv::output_of(data.call.problem).shape;
  const double cost =
      multiply_adds(data.call.problem) + kCostOfOutput * static_cast<double>(shape.product());
  if (cost > budget && shape.product() > kSamples) {
    if (normalizes_in_place(data.call.problem)) {
      for (Dims index : sample_pixels(shape)) {
        for (; index[1] < shape[1]; ++index[1]) samples_.push_back(index);
      }
    } else {
      samples_ = sample_indices(shape, kSamples);
    }
  }
  values_ = values_of(reference_);
  if (data.call.problem.quantization.amax) amax_ = reference_.amax(samples_);
}

std::vector<conv::ReferenceValue> Expectation::values_of(const conv::Reference& reference) const {
  return samples_.empty() ? reference.all() : reference.at(samples_);
}

Verdict Expectation::check(const Outputs& actual, Accuracy accuracy) const {
  const conv::Problem& problem = data_->call.problem;
  const HostTensor& output = actual.at(conv::output_id(problem.pass));
  Verdict verdict = check(output, accuracy);
  std::map<OperandId, std::vector<conv::ReferenceValue>> statistics;
  if (problem.statistics) {
    statistics = reference_statistics(
        problem, data_->reference_inputs(), output.data(),
        actual.contains(conv::kNextA) ? actual.at(conv::kNextA).data() : nullptr);
  }
  if (problem.derivative)
    statistics = reference_gradient_sums(problem, data_->reference_inputs(), output.data());
  for (const auto& [id, name, tensor] : outputs_of(data_->call)) {
    if (id == conv::kRawGradient) include(verdict, name, check_raw_gradient(*data_, actual.at(id)));
    if (id == conv::kNormalized)
      include(verdict, name, check_normalized(*data_, output, actual.at(id)));
    if (id == conv::kAmax) include(verdict, name, check_amax(output, actual.at(id)));
    if (statistics.contains(id))
      include(verdict, name, check_vector(actual.at(id), statistics.at(id)));
  }
  return verdict;
}

// Samples only give a lower bound. But rounding is monotonic, so amax must also round to an end of
// the output's range.
Verdict Expectation::check_amax(const HostTensor& output, const HostTensor& amax) const {
  const double got = amax.at({0});
  conv::ReferenceValue expected = amax_;
  if (!samples_.empty() &&
      (got > expected.value || (std::isnan(got) && !find_nans(output).empty())))
    expected.value = got;
  Verdict verdict = check_vector(amax, {&expected, 1});
  if (std::isnan(got) || normalizes_in_place(data_->call.problem)) return verdict;

  const DataType type = output.layout().type;
  const conv::ReferenceValue top =
      conv::ReferenceScales(data_->call.problem, data_->reference_inputs()).divided({got});
  const double inner = std::abs(top.value) - top.error, outer = std::abs(top.value) + top.error;
  const auto [least, most] = range_of(output);
  const bool covers = conv::round_to(type, -outer) <= least && most <= conv::round_to(type, outer);
  const bool reached = least <= conv::round_to(type, -inner) || conv::round_to(type, inner) <= most;
  if (!covers || !reached) {
    verdict.damage = fmt::format("it is {:.9g} once divided, but the output goes from {} to {}",
                                 top.value, least, most);
  }
  return verdict;
}

Verdict Expectation::check(const HostTensor& actual, Accuracy accuracy) const {
  std::vector<conv::ReferenceValue> allowed;
  if (accuracy != Accuracy{}) allowed = values_of(data_->reference(accuracy));
  // The FFT's errors are also small beside the largest output, until a norm rescales each pixel.
  double scale = 0;
  if (accuracy.normwise && !normalizes_in_place(data_->call.problem)) {
    for (const auto& value : values_) {
      if (std::isfinite(value.value)) scale = std::max({scale, value.norm, std::abs(value.value)});
    }
  }
  Tally tally(actual);
  for (std::int64_t i = 0; i < std::ssize(values_); ++i) {
    conv::ReferenceValue value = allowed.empty() ? values_[i] : allowed[i];
    if (scale > 0)
      value.error = std::min(std::max(values_[i].error, kNormwiseError * scale), value.error);
    tally.add(samples_.empty() ? conv::unravel(i, actual.layout().shape) : samples_[i], value);
  }
  if (!samples_.empty()) {
    std::vector<Dims> nans = find_nans(actual);
    std::erase_if(nans, [&](const Dims& at) { return std::ranges::count(samples_, at) != 0; });
    const std::vector<conv::ReferenceValue> values = reference_.at(nans);
    for (std::size_t i = 0; i < nans.size(); ++i) tally.add(nans[i], values[i]);
  }
  Verdict verdict = tally.verdict();
  verdict.damage = check_gaps(actual);
  if (verdict.ok() && scale > 0 && sums_show_ && tally.mean_error() > kNormwiseMeanError * scale) {
    verdict.damage =
        fmt::format("the root mean square error is {:.1e} of the largest output, over {}",
                    tally.mean_error() / scale, kNormwiseMeanError);
  }
  return verdict;
}

bool Expectation::all_zero() const {
  return !values_.empty() &&
         std::ranges::all_of(values_, [](const auto& v) { return v.value == 0; });
}

}  // namespace kiln::tools
