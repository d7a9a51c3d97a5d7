#include "verify/host_tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <new>
#include <numbers>
#include <vector>

#include "reference/host_element.h"
#include "reference/parallel.h"
#include "reference/reference.h"

namespace kiln::tools {
namespace {

constexpr std::int64_t kGrain = 1 << 20;
constexpr std::size_t kPaletteSize = 1 << 16;

// Huge pages spare a large tensor most of its page faults, which cost more than filling it.
std::byte* allocate(std::size_t bytes) {
  constexpr std::size_t kHugePage = 2 << 20;
  const std::size_t alignment = bytes >= 2 * kHugePage ? kHugePage : 64;
  const std::size_t size = (bytes / alignment + 1) * alignment;
  void* memory = std::aligned_alloc(alignment, size);
  if (memory == nullptr) throw std::bad_alloc();
  if (alignment == kHugePage) madvise(memory, size, MADV_HUGEPAGE);
  return static_cast<std::byte*>(memory);
}

double gaussian(std::uint64_t seed) {
  const auto uniform = [](std::uint64_t bits) {
    return (static_cast<double>(bits >> 11) + 0.5) * 0x1p-53;
  };
  return std::sqrt(-2 * std::log(uniform(mix(2 * seed)))) *
         std::cos(2 * std::numbers::pi * uniform(mix(2 * seed + 1)));
}

// Random fills draw from 65,536 ready-made elements, so one hash serves four of them.
template <class Element>
const std::vector<Element>& palette(DataType type, Fill fill) {
  const auto make = [type](auto value_at) {
    std::vector<Element> elements(kPaletteSize);
    for (std::size_t i = 0; i < kPaletteSize; ++i) {
      conv::store_element(type, &elements[i], 0, value_at(i));
    }
    return elements;
  };
  static const auto integers = make([](std::size_t i) { return static_cast<double>(i % 5) - 2; });
  static const auto gaussians =
      make([type](std::size_t i) { return gaussian(i) * deviation_of(type); });
  return fill == Fill::kIntegers ? integers : gaussians;
}

template <class Element>
void fill_randomly(Element* data, std::int64_t count, const Element* choices, std::uint64_t seed) {
  conv::parallel_for(count, kGrain, [=](std::int64_t begin, std::int64_t end) {
    std::uint64_t bits = 0;
    for (std::int64_t i = begin; i < end; ++i, bits >>= 16) {
      if (i % 4 == 0) bits = mix(seed + static_cast<std::uint64_t>(i));
      data[i] = choices[bits % kPaletteSize];
    }
  });
}

// Calls `visit(position, index)` for every index of `shape`, from several threads.
template <class Visit>
void for_each_index(const Dims& shape, Visit visit) {
  conv::parallel_for(shape.product(), kGrain, [&](std::int64_t begin, std::int64_t end) {
    Dims index = conv::unravel(begin, shape);
    for (std::int64_t position = begin; position < end; ++position) {
      visit(position, index);
      for (std::size_t axis = shape.size(); axis-- > 0;) {
        if (++index[axis] < shape[axis]) break;
        index[axis] = 0;
      }
    }
  });
}

// The shape with each broadcast axis cut to one element.
Dims stored_shape(const conv::Tensor& layout) {
  Dims shape = layout.shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (layout.strides[axis] == 0) shape[axis] = std::min<std::int64_t>(shape[axis], 1);
  }
  return shape;
}

bool on_diagonal(const Dims& index, const Dims& shape) {
  for (std::size_t axis = 2; axis < shape.size(); ++axis) {
    if (index[axis] != shape[axis] / 2) return false;
  }
  return shape.size() < 2 || index[0] == index[1];
}

template <class Integer>
double load_integer(const Array& array, std::int64_t position) {
  Integer value = 0;
  std::memcpy(&value, &array.bytes[position * sizeof value], sizeof value);
  return static_cast<double>(value);
}

}  // namespace

std::uint64_t mix(std::uint64_t value) {
  value = (value + 1) * 0x9e3779b97f4a7c15;
  value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
  value = (value ^ value >> 27) * 0x94d049bb133111eb;
  return value ^ value >> 31;
}

std::optional<Fill> parse_fill(std::string_view name) {
  constexpr std::array<std::string_view, 6> kNames = {"integers",   "gaussian", "identity",
                                                      "sequential", "zeros",    "ones"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<Fill>(found - kNames.begin());
}

double deviation_of(DataType type) {
  switch (type) {
    case DataType::kE4M3: return 96;
    case DataType::kE5M2: return 8192;
    case DataType::kI8: return 32;
    default: return 1;
  }
}

double value_at(const Array& array, std::int64_t position) {
  switch (array.type) {
    case DataType::kBool:
    case DataType::kU8: return load_integer<std::uint8_t>(array, position);
    case DataType::kI8: return load_integer<std::int8_t>(array, position);
    case DataType::kI16: return load_integer<std::int16_t>(array, position);
    case DataType::kU16: return load_integer<std::uint16_t>(array, position);
    case DataType::kI32: return load_integer<std::int32_t>(array, position);
    case DataType::kU32: return load_integer<std::uint32_t>(array, position);
    case DataType::kI64: return load_integer<std::int64_t>(array, position);
    case DataType::kU64: return load_integer<std::uint64_t>(array, position);
    default: return conv::load_element(array.type, array.bytes.data(), position);
  }
}

void HostTensor::Free::operator()(std::byte* memory) const { std::free(memory); }

HostTensor::HostTensor(const conv::Tensor& layout)
    : layout_(layout), bytes_(layout.span_bytes()), data_(allocate(bytes_)) {
  if (!dense()) std::memset(data(), kPoison, bytes_);
}

HostTensor::HostTensor(const conv::Tensor& layout, const Array& array) : HostTensor(layout) {
  for_each_index(layout_.shape, [&](std::int64_t position, const Dims& index) {
    set(index, value_at(array, position));
  });
}

bool HostTensor::dense() const {
  return stored_shape(layout_).product() * size_of(layout_.type) == bytes_;
}

double HostTensor::at(const Dims& index) const {
  return conv::load_element(layout_.type, data(), conv::offset_of(index, layout_.strides));
}

void HostTensor::set(const Dims& index, double value) {
  conv::store_element(layout_.type, data(), conv::offset_of(index, layout_.strides), value);
}

void HostTensor::fill(Fill fill, std::uint64_t seed) {
  const Dims shape = stored_shape(layout_);
  if (fill != Fill::kIntegers && fill != Fill::kGaussian) {
    for_each_index(shape, [&](std::int64_t position, const Dims& index) {
      const bool one =
          fill == Fill::kOnes || (fill == Fill::kIdentity && on_diagonal(index, shape));
      set(index, static_cast<double>(fill == Fill::kSequential ? position % 256 : one));
    });
    return;
  }
  seed = mix(seed);
  conv::with_element(layout_.type, [&]<class Element>(Element) {
    const Element* choices = palette<Element>(layout_.type, fill).data();
    auto* elements = reinterpret_cast<Element*>(data());
    if (dense()) return fill_randomly(elements, shape.product(), choices, seed);
    for_each_index(shape, [&](std::int64_t position, const Dims& index) {
      elements[conv::offset_of(index, layout_.strides)] =
          choices[mix(seed + static_cast<std::uint64_t>(position)) % kPaletteSize];
    });
  });
}

Array HostTensor::to_array() const {
  const DataType type = is_saved_as_f32(layout_.type) ? DataType::kF32 : layout_.type;
  Array array{type,
              {layout_.shape.begin(), layout_.shape.end()},
              std::string(layout_.shape.product() * size_of(type), '\0')};
  for_each_index(layout_.shape, [&](std::int64_t position, const Dims& index) {
    conv::store_element(type, array.bytes.data(), position, at(index));
  });
  return array;
}

}  // namespace kiln::tools
