#include "reference/reference_sums.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "reference/host_element.h"
#include "reference/reference.h"

// On each spatial axis, output position p and filter tap t meet input position
//   i = p * stride + t * dilation - pad_low.
// A pass fixes one of the three, and the valid values of the other two advance in even steps. So
// every output is a sum of products over four nested loops, each with constant strides.
namespace kiln::conv {
namespace {

struct Loop {
  std::int64_t count = 1;
  std::int64_t a_step = 0;
  std::int64_t b_step = 0;
};

struct Nest {
  std::int64_t a = 0;  // the offsets of the first term
  std::int64_t b = 0;
  std::array<Loop, 4> loops;  // channel or batch, then the spatial axes, right-aligned
};

struct Range {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

// The j in [0, limit) for which base + j * step lies in [0, size).
Range inside(std::int64_t base, std::int64_t step, std::int64_t limit, std::int64_t size) {
  if (base >= size) return {};
  const std::int64_t first = base < 0 ? (step - 1 - base) / step : 0;
  const std::int64_t end = std::min(limit, (size - 1 - base) / step + 1);
  return end > first ? Range{first, end - first} : Range{};
}

struct Axis {
  std::int64_t inputs, taps, outputs;
  std::int64_t stride, dilation, pad;
  std::int64_t x_step, y_step;
  std::int64_t w_first, w_step;  // these two take care of a flipped filter
};

Axis axis_of(const Problem& problem, std::size_t axis) {
  const Window& window = problem.window;
  const std::int64_t taps = problem.w.shape[axis];
  const std::int64_t w_step = problem.w.strides[axis];
  return {problem.x.shape[axis],
          taps,
          problem.y.shape[axis],
          window.stride[axis - 2],
          window.dilation[axis - 2],
          window.pad_low[axis - 2],
          problem.x.strides[axis],
          problem.y.strides[axis],
          window.flip ? (taps - 1) * w_step : 0,
          window.flip ? -w_step : w_step};
}

// A step that is never taken may be too large to multiply.
std::int64_t step_of(std::int64_t count, std::int64_t factor, std::int64_t stride) {
  return count > 1 ? factor * stride : 0;
}

Loop forward_loop(const Axis& axis, std::int64_t p, Nest& nest) {
  const std::int64_t base = p * axis.stride - axis.pad;
  const auto [t, count] = inside(base, axis.dilation, axis.taps, axis.inputs);
  if (count == 0) return {0};
  nest.a += (base + t * axis.dilation) * axis.x_step;
  nest.b += axis.w_first + t * axis.w_step;
  return {count, step_of(count, axis.dilation, axis.x_step), axis.w_step};
}

Loop data_loop(const Axis& axis, std::int64_t i, Nest& nest) {
  const std::int64_t common = std::gcd(axis.stride, axis.dilation);
  const std::int64_t t_step = axis.stride / common;
  const std::int64_t p_step = axis.dilation / common;
  for (std::int64_t t = 0; t < axis.taps; ++t) {
    const std::int64_t scaled = i + axis.pad - t * axis.dilation;
    const std::int64_t p = scaled / axis.stride;
    if (scaled < 0) break;
    if (scaled % axis.stride != 0 || p >= axis.outputs) continue;
    nest.a += p * axis.y_step;
    nest.b += axis.w_first + t * axis.w_step;
    const std::int64_t count = std::min((axis.taps - 1 - t) / t_step, p / p_step) + 1;
    return {count, step_of(count, -p_step, axis.y_step), step_of(count, t_step, axis.w_step)};
  }
  return {0};
}

Loop filter_loop(const Axis& axis, std::int64_t t, Nest& nest) {
  const std::int64_t base = t * axis.dilation - axis.pad;
  const auto [p, count] = inside(base, axis.stride, axis.outputs, axis.inputs);
  if (count == 0) return {0};
  nest.a += (base + p * axis.stride) * axis.x_step;
  nest.b += p * axis.y_step;
  return {count, step_of(count, axis.stride, axis.x_step), axis.y_step};
}

Nest nest_of(const Problem& problem, const Dims& index) {
  const Tensor& x = problem.x;
  const Tensor& w = problem.w;
  const Tensor& y = problem.y;
  const std::size_t rank = y.shape.size();
  const std::int64_t group_c = w.shape[1];
  const std::int64_t group_k = w.shape[0] / problem.window.groups;
  Nest nest;
  const auto each_axis = [&](auto loop_at) {
    for (std::size_t axis = 2; axis < rank; ++axis) nest.loops[axis + 4 - rank] = loop_at(axis);
  };
  switch (problem.pass) {
    case Pass::kForward:
      nest.a = index[0] * x.strides[0] + index[1] / group_k * group_c * x.strides[1];
      nest.b = index[1] * w.strides[0];
      nest.loops[0] = {group_c, x.strides[1], w.strides[1]};
      each_axis([&](auto axis) { return forward_loop(axis_of(problem, axis), index[axis], nest); });
      break;
    case Pass::kBackwardData: {
      const std::int64_t k = index[1] / group_c * group_k;
      nest.a = index[0] * y.strides[0] + k * y.strides[1];
      nest.b = k * w.strides[0] + index[1] % group_c * w.strides[1];
      nest.loops[0] = {group_k, y.strides[1], w.strides[0]};
      each_axis([&](auto axis) { return data_loop(axis_of(problem, axis), index[axis], nest); });
      break;
    }
    case Pass::kBackwardFilter:
      nest.a = (index[0] / group_k * group_c + index[1]) * x.strides[1];
      nest.b = index[0] * y.strides[1];
      nest.loops[0] = {x.shape[0], x.strides[0], y.strides[0]};
      each_axis([&](auto axis) {
        const std::int64_t t = problem.window.flip ? w.shape[axis] - 1 - index[axis] : index[axis];
        return filter_loop(axis_of(problem, axis), t, nest);
      });
      break;
    case Pass::kBackwardBias:
      nest.a = index[0] * y.strides[1];
      nest.loops[0] = {y.shape[0], y.strides[0], 0};
      each_axis([&](auto axis) { return Loop{y.shape[axis], y.strides[axis], 0}; });
      break;
  }
  return nest;
}

bool channels_go_innermost(const Problem& problem) {
  if (problem.pass != Pass::kForward && problem.pass != Pass::kBackwardData) return false;
  const Dims& w = problem.w.shape;
  const std::int64_t channels =
      problem.pass == Pass::kForward ? w[1] : w[0] / problem.window.groups;
  return channels >= w[w.size() - 1];
}

template <class Element>
double widen(Element element) {
  return static_cast<double>(element);
}

// Looking a half up is quicker than converting it.
const float* half_values() {
  static const std::vector<float> table = [] {
    std::vector<float> values(1 << 16);
    for (std::size_t bits = 0; bits < values.size(); ++bits) {
      values[bits] = static_cast<float>(widen(Half{static_cast<std::uint16_t>(bits)}));
    }
    return values;
  }();
  return table.data();
}

template <class A, class B, class Widen>
void add_run(const A* a, const B* b, const Loop& loop, Widen wide, ReferenceSum& sum) {
  // Two chains of additions, to hide their latency.
  std::array<double, 2> value{};
  std::array<double, 2> squares{};
  const auto add = [&](std::int64_t i, std::size_t chain) {
    const double term = wide(a[i * loop.a_step]) * wide(b[i * loop.b_step]);
    value[chain] += term;
    squares[chain] += term * term;
  };
  for (std::int64_t i = 0; i + 1 < loop.count; i += 2) {
    add(i, 0);
    add(i + 1, 1);
  }
  if (loop.count % 2 != 0) add(loop.count - 1, 0);
  sum.value += value[0] + value[1];
  sum.squares += squares[0] + squares[1];
  sum.terms += static_cast<double>(loop.count);
}

// The outputs advance through their outer loops together, and so share what is in the cache.
template <class A, class B, class Widen>
void add_nests(const A* a, const B* b, std::span<const Nest> nests, Widen wide,
               std::span<ReferenceSum> sums) {
  std::array<std::int64_t, 3> most{};
  for (const Nest& nest : nests) {
    for (std::size_t i = 0; i < most.size(); ++i) most[i] = std::max(most[i], nest.loops[i].count);
  }
  for (std::int64_t i = 0; i < most[0]; ++i) {
    for (std::int64_t j = 0; j < most[1]; ++j) {
      for (std::int64_t k = 0; k < most[2]; ++k) {
        for (std::size_t output = 0; output < nests.size(); ++output) {
          const auto& [first, second, third, run] = nests[output].loops;
          if (i >= first.count || j >= second.count || k >= third.count) continue;
          add_run(a + (nests[output].a + i * first.a_step + j * second.a_step + k * third.a_step),
                  b + (nests[output].b + i * first.b_step + j * second.b_step + k * third.b_step),
                  run, wide, sums[output]);
        }
      }
    }
  }
}

}  // namespace

void reference_sums(const Problem& problem, const void* a, const void* b,
                    std::span<const Dims> indices, std::span<ReferenceSum> sums) {
  const bool rotate = channels_go_innermost(problem);
  std::vector<Nest> nests;
  nests.reserve(indices.size());
  for (const Dims& index : indices) {
    auto& loops = nests.emplace_back(nest_of(problem, index)).loops;
    if (rotate) std::ranges::rotate(loops, loops.begin() + 1);
  }
  std::ranges::fill(sums, ReferenceSum{});
  const DataType type = source_of(problem).type;
  with_element(type, [&]<class Element>(Element one) {
    store_element(type, &one, 0, 1);
    const auto* left = static_cast<const Element*>(a);
    const auto* right = problem.pass == Pass::kBackwardBias ? &one : static_cast<const Element*>(b);
    if constexpr (std::is_same_v<Element, Half>) {
      add_nests(
          left, right, nests, [table = half_values()](Half h) -> double { return table[h.bits]; },
          sums);
    } else if constexpr (std::is_same_v<Element, E5M2>) {
      add_nests(
          left, static_cast<const E4M3*>(b), nests, [](auto element) { return widen(element); },
          sums);
    } else {
      add_nests(left, right, nests, [](Element element) { return widen(element); }, sums);
    }
  });
}

}  // namespace kiln::conv
