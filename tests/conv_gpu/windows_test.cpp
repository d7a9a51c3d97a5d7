#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cmath>

#include "conv_gpu/suite.h"
#include "formats/table.h"
#include "verify/random_problem.h"

// An output depends on its own window and on nothing else, also where a fast path reads more.
namespace kiln::testing {
namespace {

using conv::Pass;
using tools::Fill;
using tools::HostData;
using tools::HostTensor;

HostTensor& source_of(HostData& data) {
  return data.inputs.at(data.call.problem.pass == Pass::kBackwardData ? conv::kDy : conv::kX);
}

// Replaces each element by change(index, value).
template <class Change>
void change_each(HostTensor& tensor, Change change) {
  const Dims& shape = tensor.layout().shape;
  for (std::int64_t i = 0; i < shape.product(); ++i) {
    const Dims index = conv::unravel(i, shape);
    tensor.set(index, change(index, tensor.at(index)));
  }
}

// Many taps miss a pixel at the edge, but the zeros around dy would pair with it.
void spoil_edges(HostData& data) {
  HostTensor& source = source_of(data);
  const Dims& shape = source.layout().shape;
  tools::Dice dice(shape.product());
  for (const double value : {NAN, INFINITY, -INFINITY}) {
    Dims index = conv::unravel(dice.between(0, shape.product() - 1), shape);
    for (std::size_t axis = 2; axis < shape.size(); ++axis) {
      if (axis == 2 || dice.percent(70)) index[axis] = dice.percent(50) ? 0 : shape[axis] - 1;
    }
    source.set(index, value);
  }
}

TEST(ConvSuite, ANanInTheFilterReachesAtMostThePadding) {
  const auto spoil_first_tap = [](HostData& data) {
    const bool is_wgrad = data.call.problem.pass == Pass::kBackwardFilter;
    data.inputs.at(is_wgrad ? conv::kDy : conv::kW).set({1, 1, 0, 0}, NAN);
  };
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "name,   n, c,  k,  input, filter, stride, pad, dtype, layout,         passes\n"
           "pixels, 2, 16, 16, 6x7,   3,      1,      1,   f16,   channels_last,  fwd+dgrad+wgrad\n"
           "planes, 2, 16, 16, 7x8,   3,      2,      1,   f16,   channels_first, fwd+dgrad+wgrad\n"
           "strict, 2, 16, 16, 7x8,   4,      3,      1,   f32,   channels_first, "
           "fwd+dgrad+wgrad\n",
           "filters")) {
    cases.push_back(
        {.name = row.name + "-" + row.pass, .call = {row.problem}, .edit = spoil_first_tap});
  }
  run_suite(cases);
}

TEST(ConvSuite, ANanAtTheEdgeStaysInItsSums) {
  std::vector<Case> cases;
  const std::vector<tools::Workload> rows = tools::parse_table(
      "name,    n, c,  k,  input,  filter, pad, dilation, groups, flip, dtype, layout, passes\n"
      "banded,  3, 8,  8,  20x27,  7,      3,   1, 8, 0, bf16, channels_last,  fwd+dgrad+wgrad\n"
      "banded,  2, 3,  6,  19x40,  5x13,   2,   2, 3, 1, f16,  channels_first, fwd+dgrad+wgrad\n"
      "banded,  2, 4,  4,  3x9x16, 2x3x5,  1,   1, 4, 0, f16,  channels_first, fwd+wgrad\n"
      "turned,  9, 72, 80, 7x9,    3,      1,   1, 1, 0, f16,  channels_first, wgrad\n"
      "turned,  3, 48, 96, 10x17,  2x4,    0,   2, 2, 1, bf16, channels_first, wgrad\n"
      "swapped, 2, 32, 3,  14x20,  9,      4,   1, 1, 0, f16,  channels_last,  wgrad\n"
      "swapped, 2, 24, 2,  13x18,  7x5,    0,   1, 1, 1, tf32, channels_first, wgrad\n",
      "edges");
  for (const tools::Workload& row : rows) {
    for (int round = 0; round < 2; ++round) {
      // With no workspace, a filter gradient is finished by the kernel that repairs it.
      const bool alone = round == 1 && row.name != "swapped";
      cases.push_back({.name = row.name + "-" + row.pass,
                       .call = {row.problem, {.alpha = 0.5, .beta = 2.0 * round}},
                       .seed = cases.size(),
                       .options = {.workspace_limit = alone ? 0 : std::size_t{1} << 30},
                       .edit = spoil_edges,
                       .algorithm = row.name});
    }
  }
  run_suite(cases);
}

// The last section along each axis is short here, and must read nothing in place of its other taps.
TEST(ConvSuite, SectionsOfADepthwiseFilterAddUpToItsWindow) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "n, c, k, input,   filter,  stride, pad, groups, flip, dtype, layout, passes\n"
           "1, 2, 2, 36x144,  35x131,  1,      0,   2, 0, f32, channels_first, fwd+wgrad\n"
           "1, 2, 4, 3x2x150, 3x1x133, 1x1x3,  1,   2, 1, f16, channels_last,  fwd+dgrad\n",
           "sections")) {
    cases.push_back({.name = row.name + "-" + row.pass,
                     .call = {row.problem},
                     .seed = cases.size(),
                     .edit = spoil_edges,
                     .algorithm = "depthwise",
                     .trait = "taps"});
  }
  run_suite(cases);
}

TEST(ConvSuite, DepthwiseGivesEachPlaneOfADataGradientItsOwnTaps) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "n, c, k, input,  filter, stride, pad,   dilation, groups, layout,         passes\n"
           "1, 8, 8, 11x6x7, 5x3x3,  3x1x2,  2x1x1, 1,        8,      channels_last,  dgrad\n"
           "1, 8, 8, 11x6x7, 2x3x3,  3x1x2,  0x1x1, 1,        8,      channels_last,  dgrad\n"
           "1, 2, 4, 13x6x7, 3,      2x1x1,  3x1x1, 3x1x1,    2,      channels_first, dgrad\n"
           "1, 2, 4, 14x6x7, 7x2x2,  4x1x1,  5x1x1, 1,        2,      channels_first, dgrad\n",
           "planes")) {
    cases.push_back({.name = row.name,
                     .call = {row.problem},
                     .seed = cases.size(),
                     .edit = spoil_edges,
                     .algorithm = "depthwise"});
  }
  run_suite(cases);
}

// A value of a signal, from its image, its place along the line from 0 to 1, and white noise.
struct Signal {
  std::string_view name;
  double (*value)(std::int64_t image, double place, double noise);
};

constexpr Signal kSignals[] = {
    {"loud_neighbour", [](std::int64_t n, double, double v) { return n == 1 ? 1e7 * v : v; }},
    {"silence", [](std::int64_t, double t,
                   double v) { return t < 0.45 || t > 0.8 ? 0 : std::round(8e3 * v); }},
    {"decay", [](std::int64_t, double t, double v) { return v * std::pow(1e-30, t); }},
    {"steps",
     [](std::int64_t, double t, double v) { return v * std::pow(30, std::floor(t * 23) / -4); }},
    {"huge", [](std::int64_t, double t, double v) { return t > 0.5 && t < 0.51 ? 1e25 * v : v; }},
    {"tiny", [](std::int64_t, double t, double v) { return v * (t < 0.5 ? 1e-24 : 1e-31); }},
    {"clicks", [](std::int64_t, double, double v) { return std::abs(v) > 3.6 ? 300 * v : v; }},
    {"tone", [](std::int64_t, double t, double v) { return t < 0.3 ? 40 * std::sin(2e3 * t) : v; }},
    {"nans", [](std::int64_t n, double, double v) { return n == 0 && v > 3.5 ? NAN : v; }},
    {"infinities", [](std::int64_t, double, double v) { return std::abs(v) > 3.7 ? v / 0.0 : v; }},
};

TEST(ConvSuite, FftKeepsToEachWindow) {
  struct Run {
    std::size_t row;
    std::string_view block;
  };
  const std::vector<tools::Workload> rows = tools::parse_table(
      "name,  n, c, k, input, filter, pad,    dtype, layout,         passes\n"
      "short, 3, 1, 1, 3000,  513,    0,      f32,   channels_first, fwd\n"
      "both,  1, 2, 1, 9001,  130,    129:0,  f32,   channels_first, dgrad_bias_residual\n"
      "parts, 1, 1, 1, 12000, 3101,   0,      f32,   channels_first, fwd\n",
      "windows");
  std::vector<Case> cases;
  for (const auto& [row, block] : {Run{0, "4096"}, {1, "8192"}, {2, "4096"}}) {
    for (const Signal& signal : kSignals) {
      const auto edit = [&signal](HostData& data) {
        const auto length = static_cast<double>(source_of(data).layout().shape[2]);
        change_each(source_of(data), [&](const Dims& at, double noise) {
          return signal.value(at[0], static_cast<double>(at[2]) / length, noise);
        });
      };
      const conv::Problem& problem = rows[row].problem;
      cases.push_back(
          {.name = fmt::format("{}-{}", rows[row].name, signal.name),
           .call = {.problem = problem, .in_place = problem.epilogue.residual.has_value()},
           .fill = Fill::kGaussian,
           .seed = cases.size(),
           .edit = edit,
           .algorithm = "fft",
           .trait = block});
    }
  }
  // The largest errors: bursts that match the filter, from too quiet to notice to far too loud.
  for (const double height : {10, 20, 28, 40, 80, 160}) {
    const auto edit = [height](HostData& data) {
      change_each(data.inputs.at(conv::kW), [](const Dims&, double) { return 1.0 / 3; });
      change_each(source_of(data), [&](const Dims& at, double noise) {
        return (at[2] + 99 * at[0]) / 256 == 2 ? height : noise;
      });
    };
    cases.push_back({.name = fmt::format("burst-{}", height),
                     .call = {rows[0].problem},
                     .fill = Fill::kGaussian,
                     .edit = edit,
                     .algorithm = "fft",
                     .trait = "4096"});
  }
  for (const double tap : {1e20, HUGE_VAL}) {
    cases.push_back(
        {.name = fmt::format("tap-{}", tap),
         .call = {rows[0].problem},
         .fill = Fill::kGaussian,
         .edit = [tap](HostData& data) { data.inputs.at(conv::kW).set({0, 0, 7}, tap); },
         .algorithm = "fft",
         .trait = "4096"});
  }
  run_suite(cases);
}

}  // namespace
}  // namespace kiln::testing
