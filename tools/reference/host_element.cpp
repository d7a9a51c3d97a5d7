#include "reference/host_element.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <type_traits>

#include "base/number.h"

namespace kiln::conv {

constexpr std::array<double, 256> E4M3::kValues = [] {
  std::array<double, 256> values{};
  for (std::size_t bits = 0; bits < 128; ++bits) {
    const std::size_t units = bits < 8 ? bits : (8 + bits % 8) << (bits / 8 - 1);
    values[bits] = static_cast<double>(units) * 0x1p-9;
    values[128 + bits] = -values[bits];
  }
  values[127] = values[255] = std::numeric_limits<double>::quiet_NaN();
  return values;
}();

void store_element(DataType type, void* base, std::int64_t offset, double value) {
  with_element(type, [&]<class Element>(Element) {
    if constexpr (std::is_floating_point_v<Element>) {
      static_cast<Element*>(base)[offset] = static_cast<Element>(value);
    } else if constexpr (std::is_integral_v<Element>) {
      using Limits = std::numeric_limits<Element>;
      static_cast<Element*>(base)[offset] = static_cast<Element>(std::clamp<double>(
          std::isnan(value) ? 0 : std::nearbyint(value), Limits::min(), Limits::max()));
    } else {
      static_cast<Element*>(base)[offset].bits =
          static_cast<decltype(Element::bits)>(from_double(value, type));
    }
  });
}

double round_to(DataType type, double value) {
  return with_element(type, [&](auto element) {
    store_element(type, &element, 0, value);
    return static_cast<double>(element);
  });
}

}  // namespace kiln::conv
