#pragma once

#include <vector>

#include "reference/reference.h"

// What happens to a convolution's source before it meets the filter.
namespace kiln::conv {

// x, or dy in the data and bias gradients: the caller's tensor, or one that kernels compute.
class Source {
 public:
  Source() = default;
  Source(const Tensor& layout, const void* given) : layout_(layout), given_(given) {}
  // Packed channels-last, and to be filled by set().
  Source(DataType type, const Dims& shape);

  // Rounds the value. Several threads may set different elements.
  void set(std::int64_t offset, const ReferenceValue& value);
  // Call it once all are set. Returns the largest of 1, 1/16 and 0 that every value is sure to be a
  // whole multiple of, as the multiplier sees it.
  double settle(bool tf32);

  [[nodiscard]] Source after_prologue(const Prologue& prologue,
                                      const ReferenceInputs& inputs) const;
  // Upsampled, and padded unless the padding is zeros.
  [[nodiscard]] Source resampled(const Window& window) const;

  [[nodiscard]] const Tensor& layout() const { return layout_; }
  [[nodiscard]] const void* values() const { return own_.empty() ? given_ : own_.data(); }
  // How far each of a kernel's own values may be from these, since one near a tie may round the
  // other way. Null if none may differ.
  [[nodiscard]] const void* spreads() const { return spreads_.empty() ? nullptr : spreads_.data(); }

 private:
  Tensor layout_;
  const void* given_ = nullptr;
  std::vector<double> own_, spreads_;  // doubles for their alignment only
};

// Whether the window upsamples, or pads with anything but zeros.
bool resamples(const Window& window);

// For each spatial axis of the resampled x, the pixel of x that each position holds.
using PixelMaps = std::vector<std::vector<std::int64_t>>;
PixelMaps pixel_maps(const Dims& x, const Window& window);
Dims resampled_shape(const Dims& x, const PixelMaps& maps);
// What is left of the window for a resampled x.
Window after_resampling(Window window);

}  // namespace kiln::conv
