#pragma once

#include <string>

#include "conv/cost/model.h"
#include "conv/launch/step.h"

// How TMA is to see a convolution's tensors.
namespace kiln::conv::hopper {

// A map with only its axis 0: `channels`, of which a box takes `row_bytes`.
TensorMapRecipe start_map(const Request& request, int channels, int row_bytes);
// The stride is in elements.
void add_axis(TensorMapRecipe& map, i64 size, i64 stride, int box);

// x, y or one of their gradients.
struct Activations {
  std::string_view name;
  int channels;
  const i64 (&sizes)[device::kAxes];
  device::Strides strides;

  static Activations x(const device::Shape& shape);
  static Activations y(const device::Shape& shape);
  static Activations source(const device::Shape& shape) {
    return shape.transposed() ? y(shape) : x(shape);
  }
};

// Why TMA can't address the tensor, or nothing.
std::string tma_refusal(const Request& request, const Activations& tensor);

// A channels-first tensor as (pixel, channel, image), in boxes of 128 bytes by 64 channels.
std::string planes_refusal(const Request& request, const Activations& tensor);
TensorMapRecipe planes_map(const Request& request, const Activations& tensor);

// The source's channels in each step, as bytes: the swizzle width that pads them least.
int chunk_bytes(const Request& request);

// The source's windows, one after another, whatever their tap.
class WindowStream {
 public:
  static WindowStream of_source(const Request& request);
  // Of single pixels of y.
  static WindowStream of_y(const Request& request);

  // The windows are just the tensor's pixels, at one stride: a matrix.
  [[nodiscard]] bool is_flat() const;
  [[nodiscard]] std::string refusal() const;
  [[nodiscard]] TensorMapRecipe map(int chunk_bytes, int pixels) const;

 private:
  struct Axis {
    i64 windows = 1;
    int lower = 0;
    int stride = 1;
    int reach = 0;
  };

  WindowStream(const Request& request, const Activations& tensor)
      : request_(request), tensor_(tensor) {}
  [[nodiscard]] i64 upper(int axis) const;

  const Request& request_;
  Activations tensor_;
  Axis axes_[device::kAxes];
};

// A box of the source.
TensorMapRecipe patch_map(const Request& request, int chunk_bytes, int width, int height);

// How an fprop's filter gets to the tensor cores.
struct FilterRoute {
  bool repacked = false;  // TMA can't read it as it is, so it goes through the workspace
  bool transposed = false;
  // It goes there to fill its last chunk, since TMA takes four times as long for a row that ends
  // past the tensor's edge.
  bool padded = false;
  int pitch = 0;  // of a tap's channels in the workspace
  std::size_t workspace = 0;
  Cost cost;

  explicit FilterRoute(const Request& request);
  [[nodiscard]] std::string refusal(const Request& request) const;
  // Adds the repacking step, if there is one, and returns the request for the main kernel.
  [[nodiscard]] Request prepare(Request request, Steps& steps) const;
  // For what prepare() returned.
  [[nodiscard]] TensorMapRecipe map(const Request& prepared, int chunk_bytes) const;
};

}  // namespace kiln::conv::hopper
