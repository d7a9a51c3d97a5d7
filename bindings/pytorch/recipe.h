#pragma once

#include <string_view>
#include <vector>

#include "kiln/conv/plan.h"

namespace kiln::pytorch {

// What a kiln:: operator computes, whatever the sizes and strides of its tensors.
struct Recipe {
  conv::Problem problem;  // with no tensors, and no flag that says an operand is there
  conv::ExecuteOptions numbers;
  conv::Layout format = conv::Layout::kChannelsLast;  // of an input that has to be copied
  bool quantized = false;                             // its tensors may have 8 bits
  std::vector<OperandId> inputs;
  std::vector<OperandId> outputs;  // the main one first

  // From the JSON that kiln/torch/_fused.py writes. Each text is parsed once, and the result lasts
  // until this thread's next call.
  static const Recipe& parse(std::string_view options);
};

}  // namespace kiln::pytorch
