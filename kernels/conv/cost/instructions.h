#pragma once

#include "conv/problem/request.h"

// What the parts around a convolution take of a thread's instructions, for each element.
namespace kiln::conv {

// A special function counts double, since its unit is narrow.
inline double activation_instructions(device::Activation activation, const Request& request) {
  using enum device::Activation;
  switch (activation) {
    case kIdentity: return 0;
    case kRelu: return 1;
    case kClippedRelu:
    case kLeakyRelu: return 2;
    case kSigmoid:
    case kSilu: return request.element_bytes() <= 2 ? 7 : 20;
    case kGelu: return 36;
    default: return 20;
  }
}

// With the conversions to and from f32.
inline double prologue_instructions(const Request& request) {
  if (!request.prologue) return 0;
  const device::PrologueConfig& config = request.prologue->config;
  return (request.element_bytes() <= 2 ? 1.5 : 0) + (config.a || config.b ? 1 : 0) +
         activation_instructions(config.activation, request);
}

// PivotedSums of the values as stored.
inline double statistics_instructions(const Request& request) {
  if (!request.statistics) return 0;
  return request.element_bytes() <= 2 ? 4 : 3;
}

}  // namespace kiln::conv
