#pragma once

#include "conv/cost/model.h"
#include "conv/launch/step.h"
#include "device/pipeline/elementwise.h"

// Passes over a whole tensor. Each is stated as the forward pass of a 1x1 layer, from x to `out`,
// so that layers with like tensors share its kernel.
namespace kiln::conv {

using device::elementwise::Mapping;

// One of a request's activations, with all the channels of its groups.
struct Activations {
  Operand operand;
  int channels = 0;
  std::array<i64, device::kAxes> sizes{};
  device::Strides strides;

  static Activations source(const Request& request);
  static Activations output(const Request& request);
  // Packed in the workspace, and channels-last if `like` is.
  static Activations scratch(const Request& request, std::string_view name, DataType type,
                             const Activations& like, const std::array<i64, device::kAxes>& sizes);

  [[nodiscard]] double pixels() const;
  [[nodiscard]] std::size_t bytes() const;
  // Makes these the request's x, or its y.
  void put_as_x(Request& request) const;
  void put_as_y(Request& request) const;
};

// With none of `like`'s epilogue and fusions.
Request elementwise_request(const Request& like, const Activations& from, const Activations& to);

// Why the passes below can't take a tensor of this many pixels in each image, or nothing.
std::string elementwise_refusal(const Request& request, int channels, double pixels);
Mapping map_elements(const Request& pass, int most_vector = kVectorBytes);
// `steps` are the most that a thread should take.
int count_slices(const Request& pass, const Mapping& mapping, int steps);
Step elementwise_step(std::string_view name, const Request& pass, const Mapping& mapping,
                      int slices);
Cost elementwise_cost(const Request& pass, int vector, double bytes);

}  // namespace kiln::conv
