#include "verify/random_problem.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "verify/random_parts.h"

namespace kiln::tools {
namespace {

using conv::Activation;
using conv::Layout;
using conv::Pass;
using conv::Tensor;
using enum ProblemKind;

// A problem before its tensors are laid out.
struct Sketch {
  Pass pass = Pass::kForward;
  DataType type = DataType::kF16;
  conv::MathMode math = conv::MathMode::kStrict;
  Layout layout = Layout::kChannelsLast;
  std::size_t rank = 2;
  std::int64_t n = 1, group_c = 1, group_k = 1;
  Dims input, filter;
  conv::Window window;
};

struct AxisRange {
  std::int64_t least_size, most_size, most_taps;
  std::int64_t most_step = 2;  // of the stride and the dilation
};

void add_axis(Sketch& sketch, std::int64_t size, std::int64_t taps, std::int64_t stride,
              std::int64_t dilation, std::int64_t low, std::int64_t high) {
  sketch.input.push_back(std::max(size, (taps - 1) * dilation + 1 - low - high));
  sketch.filter.push_back(taps);
  sketch.window.stride.push_back(stride);
  sketch.window.dilation.push_back(dilation);
  sketch.window.pad_low.push_back(low);
  sketch.window.pad_high.push_back(high);
}

// Half the windows are like a real network's, the same on each axis; the rest differ in every way.
void add_axes(Dice& dice, Sketch& sketch, const AxisRange& range) {
  const bool usual = dice.percent(50);
  const bool strided = dice.percent(usual ? 25 : 45);
  const bool dilated = !usual && dice.percent(35);
  const std::int64_t usual_taps = dice.percent(25)   ? 1
                                  : dice.percent(60) ? 3
                                                     : dice.between(1, range.most_taps / 2) * 2 + 1;
  while (sketch.input.size() < sketch.rank) {
    const std::int64_t size = dice.between(range.least_size, range.most_size);
    if (usual) {
      add_axis(sketch, size, usual_taps, strided ? 2 : 1, 1, usual_taps / 2, usual_taps / 2);
      continue;
    }
    const std::int64_t taps = dice.between(1, range.most_taps);
    const std::int64_t stride = strided ? dice.between(1, range.most_step) : 1;
    const std::int64_t dilation = dilated ? dice.between(1, range.most_step + 1) : 1;
    const std::int64_t most_pad = (taps - 1) * dilation + (dice.percent(15) ? 2 : 0);
    const std::int64_t low = dice.between(0, most_pad);
    add_axis(sketch, size, taps, stride, dilation, low, dice.between(0, most_pad));
  }
}

// The side of an image of about `pixels`.
std::int64_t side(const Sketch& sketch, double pixels) {
  return std::llround(std::pow(pixels, 1 / static_cast<double>(sketch.rank)));
}

std::int64_t aligned_channels(Dice& dice, std::int64_t most) {
  const std::int64_t unit = dice.among({8, 32, 64});
  return unit * dice.between(1, most / unit);
}

void shape_dense(Dice& dice, Sketch& sketch, ProblemKind kind) {
  const std::int64_t taps = sketch.rank == 3 ? 3 : 5;
  const std::int64_t most_channels = kind == kManyTiles ? 96 : dice.among({64, 128, 320});
  sketch.group_c = aligned_channels(dice, most_channels);
  sketch.group_k = aligned_channels(dice, kind == kPair ? 256 : most_channels);
  // Too many channels in between, or an odd count of them, can't be fused.
  if (kind == kPair && dice.percent(8)) sketch.group_k += dice.among({3, 256});
  if (kind == kPair && dice.percent(10)) {
    sketch.group_c = aligned_channels(dice, 64);
    sketch.n = dice.between(5, 8);
    add_axes(dice, sketch, {side(sketch, 3000), side(sketch, 4000), 3});
  } else if (kind == kManyTiles) {
    sketch.n = dice.between(5, 12);
    add_axes(dice, sketch, {side(sketch, 3000), side(sketch, 6000), 3});
  } else if (kind == kLongReduction && sketch.pass == Pass::kBackwardFilter) {
    sketch.group_c = aligned_channels(dice, 64);
    sketch.group_k = aligned_channels(dice, 64);
    sketch.n = dice.between(4, 16);
    add_axes(dice, sketch, {side(sketch, 400), side(sketch, 2000), 3});
  } else if (kind == kLongReduction) {
    (sketch.pass == Pass::kForward ? sketch.group_c : sketch.group_k) += 64 * dice.between(6, 20);
    sketch.n = dice.between(1, 2);
    add_axes(dice, sketch, {side(sketch, 16), side(sketch, 150), 3});
  } else {
    add_axes(dice, sketch,
             {dice.among<std::int64_t>({1, side(sketch, 40)}), side(sketch, 900), taps});
  }
}

// So that channels-first rows, and those of a few channels, can be copied in vectors.
void align_rows(Dice& dice, Sketch& sketch) {
  std::int64_t& width = sketch.input[sketch.rank - 1];
  const std::int64_t unit = dice.among({1, 2, 4, 8, 16});
  width = (width + unit - 1) / unit * unit;
}

void shape_channels_first(Dice& dice, Sketch& sketch) {
  sketch.layout = Layout::kChannelsFirst;
  shape_dense(dice, sketch, kChannelsFirst);
  align_rows(dice, sketch);
  for (std::int64_t* channels : {&sketch.group_c, &sketch.group_k})
    *channels += dice.percent(25) ? dice.between(1, 7) : 0;
  if (sketch.input.product() < 100) sketch.n += dice.between(0, 12);
}

void shape_thin(Dice& dice, Sketch& sketch) {
  sketch.group_c = dice.among({1, 2, 3, 3, 3, 4});
  sketch.group_k = aligned_channels(dice, 128);
  if (dice.percent(60)) {
    if (dice.percent(35)) std::swap(sketch.group_c, sketch.group_k);
    add_axes(dice, sketch, {6, side(sketch, 2500), sketch.rank == 3 ? 3 : 7});
    return align_rows(dice, sketch);
  }
  const bool already_cut = dice.percent(25);
  if (already_cut) sketch.n = dice.between(1, 200);
  while (sketch.input.size() < sketch.rank) {
    const std::int64_t patch =
        sketch.rank == 3 ? dice.among({2, 4, 8}) : dice.among({2, 4, 7, 8, 16, 16});
    const std::int64_t patches = already_cut ? 1 : dice.between(1, side(sketch, 64));
    add_axis(sketch, patch * patches, patch, patch, 1, 0, 0);
  }
}

// Lines have the longest filters, and volumes the shortest.
std::int64_t most_taps(Dice& dice, const Sketch& sketch, std::initializer_list<int> usual) {
  if (sketch.rank == 3) return 3;
  return sketch.rank == 1 && dice.percent(35) ? 127 : dice.among(usual);
}

// Small groups of any width, thin dense layers, and heads.
void shape_narrow(Dice& dice, Sketch& sketch) {
  const auto channels = [&] {
    return dice.percent(80) ? dice.among<std::int64_t>({4, 4, 8, 8, 16, 16, 24, 32, 32, 48, 64})
                            : dice.between(1, 20);
  };
  sketch.window.groups = dice.percent(35) ? 1 : dice.among({2, 3, 4, 6, 8, 9, 16, 32});
  sketch.group_c = channels();
  sketch.group_k = dice.percent(55) ? sketch.group_c : channels();
  if (sketch.window.groups == 1 && dice.percent(35)) {
    sketch.group_c = aligned_channels(dice, 192);
    sketch.group_k = dice.between(1, 5);
  }
  sketch.n = dice.between(1, dice.among({3, 10}));
  const std::int64_t work = sketch.n * sketch.window.groups * sketch.group_c * sketch.group_k;
  const double pixels =
      std::clamp(dice.among({2e5, 4e6}) / static_cast<double>(work), 50.0, 4000.0);
  add_axes(dice, sketch, {2, side(sketch, pixels), most_taps(dice, sketch, {3, 3, 7}), 3});
  if (sketch.window.groups > 1 && dice.percent(40)) {
    sketch.layout = Layout::kChannelsFirst;
    align_rows(dice, sketch);
  }
}

// Many have large filters at stride 1, and half have rows of whole vectors.
void shape_depthwise(Dice& dice, Sketch& sketch) {
  const bool large = sketch.rank > 1 && dice.percent(40);
  const std::int64_t most_groups = large ? 24 : dice.among({32, 192});
  sketch.window.groups =
      dice.percent(70) ? 8 * dice.between(1, most_groups / 8) : dice.between(1, most_groups / 3);
  sketch.group_k = dice.among({1, 1, 1, 1, 1, 2, 3});
  sketch.n = dice.between(1, dice.among({3, 9}));
  const std::int64_t most_size = side(sketch, dice.among({100, 1200, large ? 5000 : 1200}));
  if (large) {
    const std::int64_t dilation = dice.percent(85) ? 1 : 2;
    while (sketch.input.size() < sketch.rank) {
      const bool deep = sketch.input.size() + 2 < sketch.rank;
      const std::int64_t taps =
          deep ? dice.between(1, 3) : dice.between(5, dice.among({9, 15, 33}));
      const std::int64_t low = dice.percent(70) ? taps / 2 * dilation : dice.between(0, taps + 1);
      add_axis(sketch, dice.between(1, most_size), taps, 1, dilation, low,
               dice.percent(70) ? (taps - 1) / 2 * dilation : dice.between(0, taps));
    }
  } else {
    add_axes(dice, sketch, {2, most_size, most_taps(dice, sketch, {7, 7, 15, 31}), 3});
  }
  if (dice.percent(50)) sketch.input[sketch.rank - 1] = (sketch.input[sketch.rank - 1] + 7) / 8 * 8;
}

void shape_long_filter(Dice& dice, Sketch& sketch) {
  sketch.rank = 1;
  sketch.type = DataType::kF32;
  sketch.math = conv::MathMode::kStrict;
  sketch.layout = dice.percent(80) ? Layout::kChannelsFirst : Layout::kChannelsLast;
  if (dice.percent(85))
    sketch.pass = dice.among({Pass::kForward, Pass::kForward, Pass::kBackwardData});
  const std::int64_t taps =
      dice.between(1, dice.among({4, 40, 600, 600, 5000, 5000, 20'000, 200'000}));
  const bool vast = taps > 5000;
  sketch.n = vast ? 1 : dice.between(1, 3);
  sketch.window.groups = vast ? dice.among({1, 1, 2}) : dice.among({1, 1, 3, 10});
  (sketch.pass == Pass::kBackwardData ? sketch.group_c : sketch.group_k) = dice.percent(80) ? 1 : 2;
  const std::int64_t low = dice.among<std::int64_t>({0, taps - 1, taps / 2});
  const std::int64_t high = dice.among<std::int64_t>({0, 0, vast ? 0 : low});
  const std::int64_t outputs = dice.between(1, dice.among({50, 3000, 30'000}));
  add_axis(sketch, std::max<std::int64_t>(1, outputs + taps - 1 - low - high), taps, 1, 1, low,
           high);
}

Sketch random_sketch(Dice& dice, ProblemKind kind) {
  Sketch sketch;
  sketch.pass = dice.among({Pass::kForward, Pass::kForward, Pass::kForward, Pass::kBackwardData,
                            Pass::kBackwardData, Pass::kBackwardFilter, Pass::kBackwardFilter});
  if (dice.percent(4)) sketch.pass = Pass::kBackwardBias;
  if (kind == kPair) sketch.pass = Pass::kForward;
  sketch.type = dice.percent(kind == kAnything ? 40 : 80)
                    ? dice.among({DataType::kF16, DataType::kBF16})
                : kind == kAnything && dice.percent(40) ? DataType::kF64
                                                        : DataType::kF32;
  if (sketch.type == DataType::kF32 && dice.percent(kind == kAnything ? 40 : 85)) {
    sketch.math = conv::MathMode::kAllowTf32;
  }
  sketch.rank = dice.among({1, 2, 2, 2, 2, 3});
  sketch.n = dice.between(1, 4);
  sketch.window.flip = dice.percent(15);
  const Layout any_layout = dice.among({Layout::kChannelsFirst, Layout::kChannelsLast});
  switch (kind) {
    case kAnything:
      sketch.layout = any_layout;
      sketch.n = dice.percent(4) ? 0 : sketch.n;
      sketch.window.groups = dice.among({1, 1, 1, 2, 3});
      sketch.group_c = dice.between(1, dice.among({4, 20, 70}));
      sketch.group_k = dice.between(1, dice.among({4, 20, 70}));
      add_axes(dice, sketch, {1, side(sketch, 250), 4, 4});
      break;
    case kThin:
      sketch.layout = any_layout;
      shape_thin(dice, sketch);
      break;
    case kDepthwise:
      sketch.layout = any_layout;
      shape_depthwise(dice, sketch);
      break;
    case kNarrow: shape_narrow(dice, sketch); break;
    case kLongFilter: shape_long_filter(dice, sketch); break;
    case kChannelsFirst: shape_channels_first(dice, sketch); break;
    default: shape_dense(dice, sketch, kind);
  }
  return sketch;
}

// Usually packed. Otherwise a slice of a larger tensor, whose padding keeps the alignment unless
// `wild`; a wild one may also have its axes in any order, or be broadcast.
Tensor lay_out(Dice& dice, const Sketch& sketch, const Dims& shape, bool wild, bool is_output) {
  Tensor tensor = Tensor::packed(sketch.type, shape, sketch.layout);
  if (dice.percent(wild ? 45 : 90)) return tensor;
  std::vector<std::size_t> axes(shape.size());
  std::iota(axes.rbegin(), axes.rend(), 0);
  if (sketch.layout == Layout::kChannelsLast)
    std::rotate(axes.begin(), axes.end() - 2, axes.end() - 1);
  if (wild && dice.percent(50)) {
    for (std::int64_t i = std::ssize(axes) - 1; i > 0; --i)
      std::swap(axes[i], axes[dice.between(0, i)]);
  }
  std::int64_t stride = wild && dice.percent(15) ? 2 : 1;
  for (const std::size_t axis : axes) {
    tensor.strides[axis] = stride;
    const std::int64_t padding = dice.percent(40) ? dice.between(1, 2) : 0;
    stride *= std::max<std::int64_t>(shape[axis], 1) + padding * (!wild && stride == 1 ? 8 : 1);
    if (shape[axis] == 1 && dice.percent(50)) tensor.strides[axis] = dice.among({0, 1, 7, 1000003});
    if (wild && !is_output && dice.percent(6)) tensor.strides[axis] = 0;
  }
  return tensor;
}

struct Finish {
  conv::Epilogue epilogue;
  conv::Scalars scalars;
};

Finish random_finish(Dice& dice, const Sketch& sketch, const Tensor& output, bool wild, bool exact,
                     double terms) {
  Finish finish;
  auto& [epilogue, scalars] = finish;
  if (dice.percent(25)) return finish;
  if (size_of(sketch.type) == 2 && dice.percent(30)) epilogue.vector_type = DataType::kF32;
  if (dice.percent(50)) scalars.alpha = exact ? dice.among({0.25, 0.5, 2.0, -1.0}) : -0.7;
  if (dice.percent(35)) scalars.beta = exact ? dice.among({0.0, 0.5, 1.0, -2.0}) : 0.3;
  if (sketch.pass == Pass::kBackwardFilter || sketch.pass == Pass::kBackwardBias) return finish;

  epilogue.bias = dice.percent(60);
  epilogue.scale = dice.percent(25);
  epilogue.propagate_nan = dice.percent(80);
  if (dice.percent(25)) scalars.gamma = exact ? dice.among({0.5, -2.0}) : 1.3;
  if (dice.percent(30)) epilogue.residual = lay_out(dice, sketch, output.shape, wild, false);
  epilogue.activation =
      exact ? dice.among({Activation::kIdentity, Activation::kIdentity, Activation::kRelu,
                          Activation::kRelu, Activation::kClippedRelu, Activation::kLeakyRelu})
            : static_cast<Activation>(dice.between(0, static_cast<int>(Activation::kSilu)));
  if (exact || dice.percent(50)) {
    scalars.coefficient = epilogue.activation == Activation::kClippedRelu ? 40 : 0.25;
  }
  // Keeps the sums where the smooth activations bend.
  if (!exact) scalars.alpha /= std::sqrt(terms);
  return finish;
}

double terms_of(const Tensor& w) {
  return static_cast<double>(w.shape.product()) / static_cast<double>(w.shape[0]);
}

void add_second(Dice& dice, Call& call, const Sketch& first, bool exact, const Parts& parts) {
  conv::Problem& problem = call.problem;
  problem.y = Tensor::packed(first.type, problem.y.shape, first.layout);
  if (dice.percent(85)) problem.epilogue.residual.reset();
  if (!problem.epilogue.residual) call.scalars.beta.reset();
  Dims w{aligned_channels(dice, dice.among({128, 512})), problem.y.shape[1]};
  const std::int64_t taps = dice.percent(85) ? 1 : 3;
  while (w.size() < first.rank + 2) w.push_back(taps);
  conv::Window window{.stride = {dice.percent(90) ? 1 : 2}, .pad_low = {taps / 2}};
  if (parts.upsample && dice.percent(30)) window.upsample = {2};
  if (parts.padding && dice.percent(30)) {
    window.pad_low = {1};
    window.padding = dice.among({conv::Padding::kReplicate, conv::Padding::kCircular});
  }
  const Tensor y =
      lay_out(dice, first, conv::output_shape(problem.y.shape, w, window), false, true);
  const Tensor filter = lay_out(dice, first, w, false, false);
  const Finish finish = random_finish(dice, first, y, false, exact, terms_of(filter));
  problem.second = {filter, y, window, finish.epilogue};
  call.second = finish.scalars;
}

}  // namespace

ProblemKind random_kind(Dice& dice) {
  constexpr std::array kPercent = {15, 30, 5, 7, 6, 4, 7, 8, 7, 11};  // in the order of the enum
  std::int64_t left = dice.between(0, 99);
  std::size_t kind = 0;
  while ((left -= kPercent.at(kind)) >= 0) ++kind;
  return static_cast<ProblemKind>(kind);
}

Call random_call(Dice& dice, ProblemKind kind, bool exact, const Parts& parts) {
  Sketch sketch = random_sketch(dice, kind);
  const Pass last = parts.channel_norm || parts.statistics || parts.derivative ? Pass::kBackwardData
                    : parts == Parts{} ? Pass::kBackwardBias
                                       : Pass::kBackwardFilter;
  if (sketch.pass > last) sketch.pass = Pass::kForward;
  add_resampling(dice, parts, sketch.input, sketch.window);
  const bool wild = kind == kAnything || (kind == kDepthwise && dice.percent(12));
  Dims x{sketch.n, sketch.group_c * sketch.window.groups};
  Dims w{sketch.group_k * sketch.window.groups, sketch.group_c};
  for (const std::int64_t size : sketch.input) x.push_back(size);
  for (const std::int64_t taps : sketch.filter) w.push_back(taps);

  Call call;
  conv::Problem& problem = call.problem;
  problem = {.pass = sketch.pass,
             .x = lay_out(dice, sketch, x, wild,
                          sketch.pass == Pass::kBackwardData || parts.norm_backward),
             .w = lay_out(dice, sketch, w, wild, sketch.pass == Pass::kBackwardFilter),
             .y = lay_out(dice, sketch, conv::output_shape(x, w, sketch.window), wild,
                          sketch.pass == Pass::kForward || parts.norm_backward),
             .window = sketch.window,
             .math = sketch.math};
  const Finish finish =
      random_finish(dice, sketch, sketch.pass == Pass::kBackwardData ? problem.x : problem.y, wild,
                    exact, terms_of(problem.w));
  problem.epilogue = finish.epilogue;
  call.scalars = finish.scalars;
  if (sketch.pass == Pass::kBackwardFilter && problem.epilogue.vector_type) {
    problem.w.type = DataType::kF32;
  }
  if (sketch.pass == Pass::kBackwardBias) problem.x = problem.w = {};
  if (kind == kPair) add_second(dice, call, sketch, exact, parts);
  add_fusions(dice, parts, exact, call);

  auto& residual = (problem.second ? problem.second->epilogue : problem.epilogue).residual;
  call.in_place = residual && dice.percent(35);
  if (call.in_place) residual = conv::output_of(problem);
  problem = conv::validated(problem);
  return call;
}

}  // namespace kiln::tools
