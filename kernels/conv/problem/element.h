#pragma once

#include <string_view>

#include "device/core/element.h"
#include "kiln/conv/problem.h"

namespace kiln::conv {

// A row of the table in device/core/element.h.
struct Element {
  DataType type;
  std::string_view device_type;  // as code in kiln::device spells it
  DataType accumulator;
  DataType filter;
  device::Mma mma;
  bool transposes;
};

bool is_element(DataType type);
// Throws for a type that the table lacks.
const Element& element_of(DataType type);

// Of what the pass reads first: x, or dy in the data and bias gradients.
DataType source_type(const Problem& problem);
// Whether it is a forward pass or a data gradient whose source has 8 bits.
bool has_8_bit_inputs(const Problem& problem);

}  // namespace kiln::conv
