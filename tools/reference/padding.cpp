#include "reference/padding.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "reference/host_element.h"
#include "reference/parallel.h"

namespace kiln::conv {
namespace {

// What lies between its elements counts too, which at worst costs a needless probe.
bool is_finite(const Tensor& tensor, const void* data) {
  std::atomic<bool> finite = true;
  with_element(tensor.type, [&]<class Element>(Element) {
    const auto* elements = static_cast<const Element*>(data);
    const auto count = static_cast<std::int64_t>(tensor.span_bytes() / sizeof(Element));
    parallel_for(count, 1 << 20, [&](std::int64_t begin, std::int64_t end) {
      const auto is_number = [](Element each) { return std::isfinite(static_cast<double>(each)); };
      if (!std::all_of(elements + begin, elements + end, is_number)) finite = false;
    });
  });
  return finite;
}

}  // namespace

std::optional<Problem> padding_probe(const Problem& problem, const void* b) {
  if (is_finite(problem.pass == Pass::kBackwardFilter ? problem.y : problem.w, b)) return {};
  Problem probe = problem;
  Window& window = probe.window;
  const bool of_dy = problem.pass == Pass::kBackwardData;
  Tensor& source = of_dy ? probe.y : probe.x;
  source.strides = Dims::filled(source.shape.size(), 0);
  for (std::size_t axis = 0; axis + 2 < source.shape.size(); ++axis) {
    const std::int64_t reach = problem.w.shape[axis + 2] * window.dilation[axis];
    if (of_dy) {
      const std::int64_t more = reach / window.stride[axis] + 1;
      source.shape[axis + 2] += 2 * more;
      window.pad_low[axis] += more * window.stride[axis];
    } else {
      source.shape[axis + 2] = problem.y.shape[axis + 2] * window.stride[axis] + reach;
      window.pad_low[axis] = 0;
    }
  }
  return probe;
}

}  // namespace kiln::conv
