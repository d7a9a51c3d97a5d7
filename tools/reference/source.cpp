#include "reference/source.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "reference/activation.h"
#include "reference/host_element.h"
#include "reference/parallel.h"

namespace kiln::conv {
namespace {

// Calls `visit(offset, index)` for channel 0 of each pixel of a packed channels-last tensor, from
// several threads.
template <class Visit>
void for_each_pixel(const Dims& shape, Visit visit) {
  const Dims pixels = pixels_of(shape);
  parallel_for(pixels.product(), 1 + (1 << 16) / shape[1], [&](std::int64_t at, std::int64_t end) {
    for (; at < end; ++at) visit(at * shape[1], unravel(at, pixels));
  });
}

std::int64_t pixel_inside(std::int64_t position, std::int64_t size, Padding padding) {
  switch (padding) {
    case Padding::kReflect: return size - 1 - std::abs(size - 1 - std::abs(position));
    case Padding::kCircular: return (position + size) % size;
    default: return std::clamp<std::int64_t>(position, 0, size - 1);
  }
}

}  // namespace

Source::Source(DataType type, const Dims& shape)
    : layout_(Tensor::packed(type, shape, Layout::kChannelsLast)),
      own_(layout_.span_bytes() / sizeof(double) + 1),
      spreads_(own_.size()) {}

void Source::set(std::int64_t offset, const ReferenceValue& value) {
  const DataType type = layout_.type;
  store_element(type, own_.data(), offset, value.value);
  if (value.error == 0) return;
  const double spread =
      round_to(type, value.value + value.error) - round_to(type, value.value - value.error);
  if (spread != 0 && std::isfinite(spread)) store_element(type, spreads_.data(), offset, spread);
}

double Source::settle(bool tf32) {
  if (std::ranges::any_of(spreads_,
                          [](double bits) { return std::bit_cast<std::uint64_t>(bits) != 0; }))
    return 0;
  spreads_ = {};
  double unit = 1;
  for (std::int64_t i = 0; i < layout_.shape.product(); ++i) {
    const double value = load_element(layout_.type, own_.data(), i);
    if (value != std::floor(value)) unit = 0x1p-4;
    if (value * 16 != std::floor(value * 16)) return 0;
    if (tf32 && round_to(DataType::kF16, value) != value) return 0;
  }
  return unit;
}

Source Source::after_prologue(const Prologue& prologue, const ReferenceInputs& inputs) const {
  const DataType type = layout_.type;
  const DataType real = type == DataType::kF64 ? type : DataType::kF32;
  const auto activation =
      ActivationFunction::of(prologue.activation, inputs.scalars.prologue_coefficient);
  const void* a = prologue.a ? inputs.need(kPrologueA) : nullptr;
  const void* b = prologue.b ? inputs.need(kPrologueB) : nullptr;
  const bool rounds = !inputs.small_integers &&
                      (prologue.a || prologue.b || activation.kind >= Activation::kLeakyRelu);
  const std::int64_t channels = layout_.shape[1];

  Source result(type, layout_.shape);
  for_each_pixel(layout_.shape, [&](std::int64_t to, const Dims& pixel) {
    const std::int64_t from = offset_of(pixel, layout_.strides);
    const std::int64_t row = prologue.per == Per::kImageAndChannel ? pixel[0] * channels : 0;
    for (std::int64_t c = 0; c < channels; ++c) {
      const double product = load_element(type, values(), from + c * layout_.strides[1]) *
                             (a != nullptr ? load_element(real, a, row + c) : 1);
      const double v = product + (b != nullptr ? load_element(real, b, row + c) : 0);
      // The product may be rounded apart from the sum.
      const double error = rounds ? roundoff(type) * (std::abs(product) + std::abs(v)) : 0;
      result.set(to + c, activation.bounded({v, error}, type));
    }
  });
  return result;
}

Source Source::resampled(const Window& window) const {
  const PixelMaps maps = pixel_maps(layout_.shape, window);
  Source result(layout_.type, resampled_shape(layout_.shape, maps));
  if (spreads_.empty()) result.spreads_ = {};
  const auto copy = [&]<class Element>(const Element* from, Element* to) {
    for_each_pixel(result.layout_.shape, [&](std::int64_t first, Dims pixel) {
      for (std::size_t axis = 0; axis < maps.size(); ++axis)
        pixel[axis + 2] = maps[axis][pixel[axis + 2]];
      const Element* origin = from + offset_of(pixel, layout_.strides);
      for (std::int64_t c = 0; c < layout_.shape[1]; ++c)
        std::memcpy(to + first + c, origin + c * layout_.strides[1], sizeof(Element));
    });
  };
  with_element(layout_.type, [&]<class Element>(Element) {
    copy(static_cast<const Element*>(values()), reinterpret_cast<Element*>(result.own_.data()));
    if (spreads_.empty()) return;
    copy(static_cast<const Element*>(spreads()),
         reinterpret_cast<Element*>(result.spreads_.data()));
  });
  return result;
}

bool resamples(const Window& window) {
  return window.padding != Padding::kZeros || window.upsample.product() > 1;
}

PixelMaps pixel_maps(const Dims& x, const Window& window) {
  const bool pads = window.padding != Padding::kZeros;
  PixelMaps maps(x.size() - 2);
  for (std::size_t axis = 0; axis < maps.size(); ++axis) {
    const std::int64_t size = x[axis + 2] * window.upsample[axis];
    const std::int64_t end = size + (pads ? window.pad_high[axis] : 0);
    for (std::int64_t at = pads ? -window.pad_low[axis] : 0; at < end; ++at)
      maps[axis].push_back(pixel_inside(at, size, window.padding) / window.upsample[axis]);
  }
  return maps;
}

Dims resampled_shape(const Dims& x, const PixelMaps& maps) {
  Dims shape{x[0], x[1]};
  for (const auto& map : maps) shape.push_back(std::ssize(map));
  return shape;
}

Window after_resampling(Window window) {
  const std::size_t rank = window.upsample.size();
  if (window.padding != Padding::kZeros) window.pad_low = window.pad_high = Dims::filled(rank, 0);
  window.padding = Padding::kZeros;
  window.upsample = Dims::filled(rank, 1);
  return window;
}

}  // namespace kiln::conv
