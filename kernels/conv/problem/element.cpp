#include "conv/problem/element.h"

#include <algorithm>
#include <optional>
#include <string>

#include "kiln/error.h"

namespace kiln::conv {
namespace {

using device::BFloat16;
using device::E4M3;
using device::E5M2;
using device::Half;
using device::Int8;

template <class T>
constexpr std::optional<DataType> kDataType;
#define KILN_DATA_TYPE(id, type, ...) \
  template <>                         \
  [[maybe_unused]] constexpr std::optional<DataType> kDataType<type> = DataType::id;
KILN_ELEMENTS(KILN_DATA_TYPE, )

#define KILN_ELEMENT(id, type, accumulator, filter, mma, depth, ptx, w_ptx, transposes, ...) \
  {DataType::id,     #type,     kDataType<accumulator>.value(), kDataType<filter>.value(),   \
   device::Mma::mma, transposes},
constexpr Element kElements[] = {KILN_ELEMENTS(KILN_ELEMENT, )};

}  // namespace

bool is_element(DataType type) { return std::ranges::count(kElements, type, &Element::type) > 0; }

DataType source_type(const Problem& problem) {
  const bool from_x = problem.pass == Pass::kForward || problem.pass == Pass::kBackwardFilter;
  return (from_x ? problem.x : problem.y).type;
}

bool has_8_bit_inputs(const Problem& problem) {
  const DataType type = source_type(problem);
  return problem.pass <= Pass::kBackwardData && is_element(type) && size_of(type) == 1;
}

const Element& element_of(DataType type) {
  for (const Element& element : kElements) {
    if (element.type == type) return element;
  }
  throw Error(ErrorCode::kUnsupported, "no convolution takes " + std::string(to_string(type)));
}

}  // namespace kiln::conv
