#include "reference/reference.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "kiln/error.h"
#include "reference/activation.h"
#include "reference/gradients.h"
#include "reference/host_element.h"
#include "reference/norms.h"
#include "reference/padding.h"
#include "reference/parallel.h"
#include "reference/quantization.h"
#include "reference/reference_sums.h"
#include "reference/source.h"

namespace kiln::conv {

// One convolution and its epilogue.
struct Reference::Stage {
  Problem problem;  // without `second`, and as it is once x is resampled
  Tensor output;
  Source source;
  const void* b = nullptr;
  const void* bias = nullptr;
  const void* scale = nullptr;
  const void* z = nullptr;
  Dims z_strides;
  double alpha = 1, beta = 0, gamma = 1;
  ReferenceScales scales;
  ActivationFunction activation;
  // Every product is a whole multiple of this. Zero if nothing of the kind is known.
  double unit = 0;
  // Only in the data gradient of a resampled x: for each spatial axis and pixel of dx, the
  // positions whose gradients it gathers.
  std::vector<PixelMaps> copies;
  // What a folded filter's rounding may add to a sum, as a share of the norm of its terms.
  double folding_error = 0;
  // Only for normwise accuracy: a filter of ones, and the norm of each output channel's own.
  std::vector<float> ones;
  std::vector<double> filter_norms;
  std::optional<Problem> padding_probe;
};

namespace {

using Stage = Reference::Stage;

constexpr std::int64_t kBatch = 128;
constexpr double kNormwiseError = 1e-5;
constexpr double kZero = 0;  // in every element type

struct OperandIds {
  OperandId w, bias, scale, z;
};

void bound_by_norms(Stage& stage) {
  const Problem& problem = stage.problem;
  const Tensor& w = problem.w;
  const bool is_forward = problem.pass == Pass::kForward;
  const bool is_line = is_forward ? w.shape[1] == 1 : w.shape[0] == problem.window.groups;
  if (problem.pass > Pass::kBackwardData || w.shape.size() != 3 || w.type != DataType::kF32 ||
      !is_line) {
    return;
  }
  stage.unit = 0;
  stage.ones.assign(w.span_bytes() / sizeof(float), 1);
  for (std::int64_t channel = 0; channel < w.shape[0] * w.shape[1]; ++channel) {
    double squares = 0;
    for (std::int64_t tap = 0; tap < w.shape[2]; ++tap) {
      const Dims index{channel / w.shape[1], channel % w.shape[1], tap};
      squares += std::pow(load_element(w.type, stage.b, offset_of(index, w.strides)), 2);
    }
    stage.filter_norms.push_back(std::sqrt(squares));
  }
}

bool uses_tf32(const Problem& problem) {
  return problem.math == MathMode::kAllowTf32 && source_of(problem).type == DataType::kF32;
}

// Independent errors, each at most its bound, add up to no more than this many norms of the bounds.
double norms_of_independent(double terms) { return std::sqrt(std::min(terms, 25.0)); }

void allow_folding(Stage& stage, const Window& window) {
  const Tensor& w = stage.problem.w;
  double taps = 1;  // the most that are added up
  for (std::size_t axis = 0; axis < window.upsample.size(); ++axis)
    taps *= static_cast<double>(std::min(window.upsample[axis], w.shape[axis + 2]));
  // TF32 has as many digits as f16, and may drop the rest.
  const double step = uses_tf32(stage.problem)    ? 0x1p-10
                      : w.type == DataType::kF16  ? 0x1p-11
                      : w.type == DataType::kBF16 ? 0x1p-8
                                                  : taps * conv::roundoff(w.type);
  bool exact = stage.unit > 0;
  for (std::int64_t i = 0; exact && i < w.shape.product(); ++i) {
    const double tap = load_element(w.type, stage.b, offset_of(unravel(i, w.shape), w.strides));
    exact = std::abs(tap) * taps * step <= 1;
  }
  if (!exact && taps > 1) stage.folding_error = step * std::sqrt(taps);
}

void resample(Stage& stage) {
  Problem& problem = stage.problem;
  if (problem.pass == Pass::kBackwardData) {
    const PixelMaps maps = pixel_maps(problem.x.shape, problem.window);
    for (std::size_t axis = 0; axis < maps.size(); ++axis) {
      PixelMaps& copies = stage.copies.emplace_back(problem.x.shape[axis + 2]);
      for (std::int64_t at = 0; at < std::ssize(maps[axis]); ++at)
        copies[maps[axis][at]].push_back(at);
    }
    problem.x.shape = resampled_shape(problem.x.shape, maps);
  } else {
    stage.source = stage.source.resampled(problem.window);
    problem.x = stage.source.layout();
  }
  problem.window = after_resampling(problem.window);
}

bool reads_x(Pass pass) { return pass == Pass::kForward || pass == Pass::kBackwardFilter; }

// Each value of `source` is a whole multiple of `unit`, if the operands hold integers.
Stage make_stage(const Problem& problem, Source source, double unit, const ReferenceInputs& inputs,
                 const Scalars& scalars, const OperandIds& ids) {
  const Epilogue& epilogue = problem.epilogue;
  Stage stage{.problem = problem,
              .source = std::move(source),
              .alpha = scalars.alpha,
              .beta = scalars.beta.value_or(epilogue.residual ? 1 : 0),
              .gamma = scalars.gamma,
              .scales = {problem, inputs},
              .activation = ActivationFunction::of(epilogue.activation, scalars.coefficient),
              .unit = inputs.small_integers ? unit : 0};
  stage.problem.second.reset();
  stage.output = output_of(stage.problem);
  (reads_x(problem.pass) ? stage.problem.x : stage.problem.y) = stage.source.layout();
  if (problem.pass != Pass::kBackwardBias) {
    stage.b = inputs.need(problem.pass == Pass::kBackwardFilter ? kDy : ids.w);
    if (inputs.accuracy.normwise) bound_by_norms(stage);
    if (inputs.accuracy.folded_filter && problem.pass != Pass::kBackwardFilter &&
        !is_8_bit(problem))
      allow_folding(stage, problem.window);
    if (resamples(problem.window)) resample(stage);
    stage.padding_probe = padding_probe(stage.problem, stage.b);
  }
  if (epilogue.bias) stage.bias = inputs.need(ids.bias);
  if (epilogue.scale) stage.scale = inputs.need(ids.scale);
  if (stage.beta != 0) {
    stage.z = inputs.need(epilogue.residual ? ids.z : output_id(problem.pass));
    stage.z_strides = epilogue.residual.value_or(stage.output).strides;
  }
  return stage;
}

double roundoff(const Stage& stage) { return conv::roundoff(stage.problem.y.type); }

// Each addition errs by a roundoff of its partial sum, in any order. Partial sums stay near the
// terms' norm where signs are mixed, and below the total where they aren't. TF32 drops up to
// 2^-10 of each factor, which shrinks the total and scatters it by a fraction of the norm.
double sum_error(const Stage& stage, const ReferenceSum& sum) {
  if (source_of(stage.problem).type == DataType::kI8) return 0;
  if (is_8_bit(stage.problem)) return fp8_sum_error(stage.problem, sum, stage.unit > 0);
  const double norm = std::sqrt(sum.squares);
  if (std::sqrt(sum.terms) * norm < stage.unit / roundoff(stage)) return 0;
  const double error = (sum.terms + 8) * roundoff(stage) * (norm + std::abs(sum.value));
  return uses_tf32(stage.problem) ? error + 0x1p-9 * (2 * norm + std::abs(sum.value)) : error;
}

// Whether the epilogue rounds nowhere, given terms whose sizes add up to `magnitude`.
bool epilogue_is_exact(const Stage& stage, std::int64_t channel, double magnitude) {
  if (stage.output.type == DataType::kI32) return true;
  const ReferenceScales& scales = stage.scales;
  return stage.activation.is_exact() && in_quarters(stage.alpha) && in_quarters(stage.beta) &&
         scales.in_quarters(channel) && in_quarters(stage.alpha * scales.of_sum(channel)) &&
         in_quarters(stage.beta * scales.of_residual()) && in_quarters(stage.gamma) &&
         magnitude * 16 < stage.unit / roundoff(stage);
}

ReferenceValue finish(const Stage& stage, const Dims& index, const ReferenceSum& sum,
                      double error) {
  const Epilogue& epilogue = stage.problem.epilogue;
  const auto per_channel = [&](const void* vector, double absent) {
    return vector != nullptr ? load_element(*epilogue.vector_type, vector, index[1]) : absent;
  };
  const double gain = stage.alpha * stage.scales.of_sum(index[1]) * per_channel(stage.scale, 1);
  const double bias = stage.gamma * per_channel(stage.bias, 0);
  const double z = stage.beta == 0 ? 0
                                   : stage.beta * stage.scales.of_residual() *
                                         load_element(stage.output.type, stage.z,
                                                      offset_of(index, stage.z_strides));
  const bool z_last = epilogue.residual_after_activation;
  const double v = gain * sum.value + (z_last ? 0 : z) + bias;
  ReferenceValue result{.value =
                            stage.activation(std::isnan(v) && !epilogue.propagate_nan ? 0 : v)};
  if (z_last) result.value += z;
  if (!std::isfinite(v) || !std::isfinite(result.value)) {
    // An infinity may end as a finite value, to which z is then added.
    if (z_last && std::isfinite(result.value))
      result.error = 2 * roundoff(stage) * (std::abs(result.value) + std::abs(z));
    return result;
  }

  const double slope = stage.activation.slope();
  const double magnitude = slope * (std::abs(gain * sum.value) + std::abs(z) + std::abs(bias));
  result.norm = slope * std::abs(gain) * std::sqrt(sum.squares);
  result.error = slope * std::abs(gain) * error;
  if (!epilogue_is_exact(stage, index[1], magnitude))
    result.error += 8 * roundoff(stage) * magnitude;
  result.error += stage.activation.function_error(v, stage.problem.y.type);
  return result;
}

// The outputs of the resampled problem that add up to output `index`.
std::vector<Dims> pieces_of(const Stage& stage, const Dims& index) {
  std::vector<Dims> pieces{index};
  for (std::size_t axis = 0; axis < stage.copies.size(); ++axis) {
    for (Dims piece : std::exchange(pieces, {})) {
      for (const std::int64_t position : stage.copies[axis][index[axis + 2]]) {
        piece[axis + 2] = position;
        pieces.push_back(piece);
      }
    }
  }
  return pieces;
}

std::vector<ReferenceSum> sums_of(const Stage& stage, const Problem& problem, const void* a,
                                  const void* b, std::span<const Dims> indices) {
  std::vector<ReferenceSum> sums(indices.size());
  if (stage.copies.empty()) {
    reference_sums(problem, a, b, indices, sums);
    return sums;
  }
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const std::vector<Dims> pieces = pieces_of(stage, indices[i]);
    std::vector<ReferenceSum> parts(pieces.size());
    reference_sums(problem, a, b, pieces, parts);
    for (const auto& [value, squares, terms] : parts)
      sums[i] = {sums[i].value + value, sums[i].squares + squares, sums[i].terms + terms};
  }
  return sums;
}

// Calls `take(position, index, value)` for `count` outputs, from several threads.
template <class IndexAt, class Take>
void evaluate(const Stage& stage, std::int64_t count, IndexAt index_at, Take take) {
  parallel_for(count, kBatch, [&](std::int64_t begin, std::int64_t end) {
    std::vector<Dims> indices;
    for (std::int64_t position = begin; position < end; ++position) {
      indices.push_back(index_at(position));
    }
    const Source& source = stage.source;
    const auto sums_over = [&](const void* a, const void* b) {
      return sums_of(stage, stage.problem, a, b, indices);
    };
    const std::vector<ReferenceSum> sums = sums_over(source.values(), stage.b);
    std::vector<ReferenceSum> doubts(indices.size()), windows, padded(indices.size());
    if (source.spreads() != nullptr) doubts = sums_over(source.spreads(), stage.b);
    if (!stage.ones.empty()) windows = sums_over(source.values(), stage.ones.data());
    if (stage.padding_probe)
      padded = sums_of(stage, *stage.padding_probe, &kZero, stage.b, indices);
    for (std::size_t i = 0; i < indices.size(); ++i) {
      const double own = windows.empty() ? sum_error(stage, sums[i])
                                         : kNormwiseError * std::sqrt(windows[i].squares) *
                                               stage.filter_norms[indices[i][1]];
      const double inherited =
          norms_of_independent(sums[i].terms) *
          (std::sqrt(doubts[i].squares) + stage.folding_error * std::sqrt(sums[i].squares));
      ReferenceValue value =
          stage.scales.divided(finish(stage, indices[i], sums[i], own + inherited));
      if (std::isnan(padded[i].value) && padded[i].terms > sums[i].terms) {
        const ReferenceValue other = stage.scales.divided(finish(stage, indices[i], padded[i], 0));
        value.with_padding = {other.value, other.error};
      }
      take(begin + static_cast<std::int64_t>(i), indices[i], value);
    }
  });
}

template <class Take>
void evaluate_all(const Stage& stage, Take take) {
  const Dims& shape = stage.output.shape;
  evaluate(stage, shape.product(), [&](std::int64_t at) { return unravel(at, shape); }, take);
}

Stage first_stage(const Problem& problem, const ReferenceInputs& inputs) {
  Source source = reads_x(problem.pass) ? Source(problem.x, inputs.need(kX))
                                        : Source(problem.y, inputs.need(kDy));
  double unit = 1;
  if (problem.prologue) {
    source = source.after_prologue(*problem.prologue, inputs);
    unit = source.settle(uses_tf32(problem));
  }
  return make_stage(problem, std::move(source), unit, inputs, inputs.scalars,
                    {kW, kBias, kScale, kZ});
}

Stage second_stage(const Stage& first, const SecondConvolution& second,
                   const ReferenceInputs& inputs) {
  Source middle(first.output.type, first.output.shape);
  evaluate_all(first, [&](std::int64_t, const Dims& index, const ReferenceValue& v) {
    middle.set(offset_of(index, middle.layout().strides), v.single());
  });
  const double unit = middle.settle(uses_tf32(first.problem));
  const Problem problem{.x = middle.layout(),
                        .w = second.w,
                        .y = second.y,
                        .window = second.window,
                        .epilogue = second.epilogue,
                        .math = first.problem.math};
  return make_stage(problem, std::move(middle), unit, inputs, inputs.second,
                    {kW1, kBias1, kScale1, kZ1});
}

// All the channels of each of `pixels` in turn, normalised.
std::vector<ReferenceValue> normalized_pixels(const Stage& stage, const ReferenceChannelNorm& norm,
                                              std::span<const Dims> pixels) {
  const std::int64_t channels = stage.output.shape[1];
  std::vector<ReferenceValue> values(pixels.size() * channels);
  evaluate(
      stage, std::ssize(values),
      [&](std::int64_t at) {
        Dims index = pixels[at / channels];
        index[1] = at % channels;
        return index;
      },
      [&](std::int64_t at, const Dims&, const ReferenceValue& v) { values[at] = v.single(); });
  parallel_for(std::ssize(pixels), kBatch, [&](std::int64_t at, std::int64_t end) {
    for (; at < end; ++at) norm.apply(std::span(values).subspan(at * channels, channels));
  });
  return values;
}

}  // namespace

Tensor output_of(const Problem& problem) {
  switch (problem.pass) {
    case Pass::kForward: return problem.second ? problem.second->y : problem.y;
    case Pass::kBackwardData: return problem.x;
    case Pass::kBackwardFilter: return problem.w;
    default: return {*problem.epilogue.vector_type, {problem.y.shape[1]}, {1}};
  }
}

OperandId output_id(Pass pass) {
  constexpr std::array kIds = {kY, kDx, kDw, kDbias};
  return kIds.at(static_cast<std::size_t>(pass));
}

const Tensor& source_of(const Problem& problem) {
  return reads_x(problem.pass) ? problem.x : problem.y;
}

Dims unravel(std::int64_t position, const Dims& shape) {
  Dims index = shape;
  for (std::size_t axis = shape.size(); axis-- > 0; position /= shape[axis]) {
    index[axis] = position % shape[axis];
  }
  return index;
}

std::int64_t offset_of(const Dims& index, const Dims& strides) {
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < index.size(); ++axis) offset += index[axis] * strides[axis];
  return offset;
}

Dims pixels_of(Dims shape) {
  shape[1] = 1;
  return shape;
}

const void* ReferenceInputs::need(OperandId id) const {
  const auto found = operands.find(id);
  if (found != operands.end()) return found->second;
  throw Error(ErrorCode::kInvalidArgument,
              fmt::format("the reference needs operand '{}'", static_cast<char>(id)));
}

Reference::Reference(const Problem& problem, const ReferenceInputs& inputs) {
  const Problem full = validated(problem);
  if (full.second && !full.epilogue.residual && inputs.scalars.beta.value_or(0) != 0) {
    throw Error(ErrorCode::kInvalidArgument,
                "the first convolution of a pair has no old output for beta to scale");
  }
  ReferenceInputs read = inputs;
  if (full.norm_backward) {
    const bool is_x = full.pass == Pass::kForward;
    raw_gradient_ = std::make_shared<std::vector<double>>(
        (is_x ? full.x : full.y).span_bytes() / sizeof(double) + 1);
    write_raw_gradient(full, inputs, raw_gradient_->data());
    read.operands[is_x ? kX : kDy] = raw_gradient_->data();
    read.small_integers = false;
  }
  if (full.derivative) derivative_ = std::make_shared<ReferenceDerivative>(full, inputs);
  Stage first = first_stage(full, read);
  stage_ = std::make_shared<Stage>(full.second ? second_stage(first, *full.second, inputs)
                                               : std::move(first));
  if (full.channel_norm && full.channel_norm->in_place)
    norm_ = std::make_shared<ReferenceChannelNorm>(full, inputs);
}

ReferenceValue Reference::finished(const Dims& index, const ReferenceValue& value) const {
  return derivative_ ? (*derivative_)(index, value.single()) : value;
}

std::vector<ReferenceValue> Reference::at(std::span<const Dims> indices) const {
  std::vector<ReferenceValue> values(indices.size());
  if (!norm_) {
    evaluate(
        *stage_, std::ssize(indices), [&](std::int64_t at) { return indices[at]; },
        [&](std::int64_t at, const Dims& index, const ReferenceValue& value) {
          values[at] = finished(index, value);
        });
    return values;
  }
  const Tensor& output = stage_->output;
  const auto key_of = [&](const Dims& index) {
    return offset_of(index, output.strides) - index[1] * output.strides[1];
  };
  std::map<std::int64_t, std::size_t> places;
  std::vector<Dims> pixels;
  for (const Dims& index : indices) {
    if (places.emplace(key_of(index), pixels.size()).second) pixels.push_back(index);
  }
  const std::vector<ReferenceValue> whole = normalized_pixels(*stage_, *norm_, pixels);
  for (std::size_t i = 0; i < indices.size(); ++i)
    values[i] = whole[places.at(key_of(indices[i])) * output.shape[1] + indices[i][1]];
  return values;
}

std::vector<ReferenceValue> Reference::all() const {
  const Dims& shape = stage_->output.shape;
  std::vector<ReferenceValue> values(shape.product());
  if (norm_) {
    std::vector<Dims> indices(values.size());
    for (std::int64_t i = 0; i < shape.product(); ++i) indices[i] = unravel(i, shape);
    return at(indices);
  }
  evaluate_all(*stage_, [&](std::int64_t at, const Dims& index, const ReferenceValue& v) {
    values[at] = finished(index, v);
  });
  return values;
}

ReferenceValue Reference::amax(std::span<const Dims> indices) const {
  const Dims& shape = stage_->output.shape;
  std::vector<ReferenceValue> values(indices.empty() ? shape.product() : indices.size());
  evaluate(
      *stage_, std::ssize(values),
      [&](std::int64_t at) { return indices.empty() ? unravel(at, shape) : indices[at]; },
      [&](std::int64_t at, const Dims&, const ReferenceValue& v) { values[at] = v.single(); });
  return stage_->scales.amax_of(values);
}

void Reference::write(void* output) const {
  const Tensor& tensor = stage_->output;
  evaluate_all(*stage_, [&](std::int64_t, const Dims& index, const ReferenceValue& v) {
    store_element(tensor.type, output, offset_of(index, tensor.strides), finished(index, v).value);
  });
  if (norm_) norm_->write(tensor, output, output);
}

}  // namespace kiln::conv
