#pragma once

#include "device/core/activation.cuh"
#include "device/core/params.h"

namespace kiln::device {

// The formula of the Layer's channel norm. Its kernel finds the sums over each pixel's channels.
template <class Layer>
struct ChannelNorm {
  using Out = typename Layer::Out;
  using Real = Accumulator<Out>;
  static constexpr ChannelNormConfig kConfig = Layer::kChannelNorm;
  static constexpr int kChannels = Layer::kShape.groups * Layer::kShape.dest_channels();
  static constexpr bool kCentres = kConfig.norm == Norm::kLayer;

  // What depends on the channel alone.
  struct Terms {
    Real weight = 1;
    Real bias = 0;
  };

  static KILN_INLINE Terms terms(const Params& params, int channel) {
    using Element = typename Layer::ChannelVector;
    Terms terms;
    if constexpr (kConfig.weight)
      terms.weight = widen(static_cast<const Element*>(params.norm_weight)[channel]);
    if constexpr (kConfig.bias)
      terms.bias = widen(static_cast<const Element*>(params.norm_bias)[channel]);
    return terms;
  }

  // What a pixel's values are multiplied by. If kCentres, both they and the squares are of
  // distances from the mean.
  static KILN_INLINE Real factor(const Params& params, Real squares) {
    const auto epsilon = static_cast<Real>(params.scalars.epsilon);
    if constexpr (kConfig.norm == Norm::kL2) return 1 / larger(sqrt(squares), epsilon);
    return rsqrt(squares * (Real{1} / kChannels) + epsilon);
  }

  static KILN_INLINE Real finish(const Params& params, Real value, Real factor,
                                 const Terms& terms) {
    value =
        kConfig.bias ? value * factor * terms.weight + terms.bias : value * factor * terms.weight;
    return activated<kConfig.activation, Out>(value,
                                              static_cast<Real>(params.scalars.norm_coefficient));
  }
};

}  // namespace kiln::device
