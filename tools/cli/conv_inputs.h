#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cli/conv_fusions.h"
#include "cli/conv_gradients.h"
#include "cli/conv_scales.h"
#include "verify/host_data.h"

namespace kiln::cli {

// The options of `kiln conv` that say what to compute. A tensor's is a path, or "fill".
struct ConvInputs {
  static constexpr std::string_view kFill = "fill";

  struct Layer {
    std::string weight, weight_shape, bias, scale;
    std::string stride = "1", pad = "0", dilation = "1";
    std::string padding_mode = "zeros", upsample = "1";
    std::int64_t groups = 1;
    std::string activation;
    bool operator==(const Layer&) const = default;
  };

  std::string pass = "fwd";
  std::string input, input_shape, grad_output, residual;
  Layer first, second;
  std::string output_padding;
  bool flip = false;
  bool residual_after_activation = false;
  std::string expression;
  double alpha = 1;
  std::optional<double> beta, coefficient;
  ConvFusions fusions;
  ConvGradients gradients;
  ConvScales scales;
  std::string dtype;
  std::string layout = "channels_first";
  std::string fill;
  std::int64_t seed = 1;

  void declare(Command& command);
  [[nodiscard]] bool is_pair() const;
  // Every option that can name an input, and those that can name a result other than the main one.
  [[nodiscard]] std::vector<OperandFile> inputs() const;
  [[nodiscard]] std::vector<OperandFile> outputs() const;
  [[nodiscard]] std::vector<std::filesystem::path> files() const;
  [[nodiscard]] tools::HostData load() const;
  // Indexed as the input arrays are.
  [[nodiscard]] tools::Array to_array(const tools::HostTensor& output) const;
};

}  // namespace kiln::cli
