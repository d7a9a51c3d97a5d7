#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/conv_fusions.h"
#include "formats/npy.h"

namespace kiln::cli {

// The options of `kiln conv` for 8-bit inputs. A scale's is a number, a path, or "fill".
struct ConvScales {
  std::string output_dtype;
  std::string source, filter, residual, output, amax;

  void declare(Command& command);
  [[nodiscard]] std::vector<OperandFile> inputs() const;
  [[nodiscard]] std::vector<OperandFile> outputs() const;

  // The output's type beside a source of this one. Refuses the options if that has over 8 bits.
  [[nodiscard]] DataType output_type(DataType source_type) const;
  [[nodiscard]] conv::Quantization quantization(bool one_filter_scale) const;
};

// An array of one element, if `file` is a scale that was given as a number.
std::optional<tools::Array> scale_as_number(const OperandFile& file);

}  // namespace kiln::cli
