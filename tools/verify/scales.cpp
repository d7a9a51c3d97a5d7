#include "verify/scales.h"

#include <algorithm>
#include <cmath>

namespace kiln::tools {
namespace {

using conv::Activation;

// The mean number of products in a sum.
double depth_of(const conv::Problem& problem) {
  const auto outputs = static_cast<double>(conv::output_of(problem).shape.product());
  return outputs > 0 ? std::max(1.0, multiply_adds(problem) / outputs) : 1;
}

bool is_bounded(const conv::Epilogue& epilogue) {
  const Activation kind = epilogue.activation;
  return !epilogue.residual_after_activation &&
         (kind == Activation::kClippedRelu || kind == Activation::kSigmoid ||
          kind == Activation::kTanh);
}

class Chooser {
 public:
  Chooser(HostData& data, Fill fill, std::uint64_t seed) : data_(data), fill_(fill), seed_(seed) {}

  // Puts values around `scale` in the operand, and returns what is left for the host to apply.
  double place(OperandId id, double scale) {
    const auto found = data_.inputs.find(id);
    if (found == data_.inputs.end()) return scale;
    for (std::int64_t i = 0; i < found->second.layout().shape[0]; ++i)
      found->second.set({i}, scale * variation());
    return 1;
  }

 private:
  double variation() {
    seed_ = mix(seed_);
    if (fill_ == Fill::kGaussian) return 0.75 + static_cast<double>(seed_ >> 40) * 0x1p-25;
    return fill_ == Fill::kIntegers ? std::ldexp(1.0, static_cast<int>(seed_ % 3) - 1) : 1;
  }

  HostData& data_;
  Fill fill_;
  std::uint64_t seed_;
};

}  // namespace

void choose_scales(HostData& data, Fill fill, std::uint64_t seed) {
  const conv::Problem& problem = data.call.problem;
  const DataType type = conv::output_of(problem).type;
  if (type == DataType::kI32) return;
  const double root = std::sqrt(depth_of(problem));
  double source = 1, filter = 1, residual = 1, output = 1;
  if (fill == Fill::kGaussian) {
    source = 1 / deviation_of(source_of(problem).type);
    filter = 1 / (deviation_of(problem.w.type) * root);
    residual = 1 / deviation_of(type);
    if (size_of(type) == 1) output = 1.5 / deviation_of(type);
  } else if (fill == Fill::kIntegers) {
    // With their variation, these stay whole.
    if (problem.quantization.source_scale) source = 2;
    if (problem.quantization.filter_scale != conv::FilterScale::kNone) filter = 2;
    if (problem.quantization.residual_scale) residual = 4;
    const double deviation = is_bounded(problem.epilogue) ? 2 : 2 * root * source * filter;
    if (size_of(type) == 1)
      output = std::exp2(std::ceil(std::log2(deviation / deviation_of(type))));
  }

  Chooser chooser(data, fill, seed);
  conv::Scalars& scalars = data.call.scalars;
  scalars.alpha *= chooser.place(conv::kSourceScale, source);
  scalars.alpha *= chooser.place(conv::kFilterScale, filter);
  scalars.output_scale *= chooser.place(conv::kOutputScale, output);
  if (const double rest = chooser.place(conv::kResidualScale, residual); rest != 1)
    scalars.beta = rest * scalars.beta.value_or(problem.epilogue.residual ? 1 : 0);
}

}  // namespace kiln::tools
