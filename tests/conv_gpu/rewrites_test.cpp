#include <fmt/format.h>
#include <gtest/gtest.h>

#include <cmath>

#include "conv_gpu/suite.h"
#include "formats/table.h"
#include "verify/random_problem.h"

// Long strides folded into channels, and strict f32 split for the tensor cores.
namespace kiln::testing {
namespace {

using conv::Pass;
using tools::Fill;
using tools::HostData;
using tools::HostTensor;

// The two tensors whose elements are multiplied.
std::array<HostTensor*, 2> factors_of(HostData& data) {
  const Pass pass = data.call.problem.pass;
  return {&data.inputs.at(pass == Pass::kBackwardData ? conv::kDy : conv::kX),
          &data.inputs.at(pass == Pass::kBackwardFilter ? conv::kDy : conv::kW)};
}

template <class Change>
void change_values(HostTensor& tensor, Change change) {
  const Dims& shape = tensor.layout().shape;
  for (std::int64_t i = 0; i < shape.product(); ++i) {
    const Dims index = conv::unravel(i, shape);
    tensor.set(index, change(tensor.at(index)));
  }
}

void plant(HostTensor& tensor, std::initializer_list<double> values) {
  const Dims& shape = tensor.layout().shape;
  tools::Dice dice(shape.product());
  for (const double value : values)
    tensor.set(conv::unravel(dice.between(0, shape.product() - 1), shape), value);
}

void plant_non_finite(HostData& data) { plant(*factors_of(data)[0], {NAN, INFINITY, -INFINITY}); }

TEST(ConvSuite, LongStridesAreFoldedIntoChannels) {
  const std::vector<tools::Workload> rows = tools::parse_table(
      "name,   n, c,  k,  input,   filter, stride, pad,  dilation, flip, dtype, layout, passes\n"
      "stft,   2, 1,  34, 700,     64,     16,     0,    1,   0, tf32, channels_first, "
      "fwd_bias_relu+dgrad+wgrad\n"
      "ragged, 2, 5,  24, 333,     25,     10,     7:12, 1,   1, f16,  channels_last,  "
      "fwd_bias_residual+dgrad_bias_residual+wgrad\n"
      "patch,  1, 3,  16, 47x50,   14x20,  10x12,  2,    1,   0, bf16, channels_first, "
      "fwd+dgrad_bias+wgrad\n"
      "mixed,  1, 2,  9,  6x13x21, 2x3x7,  1x4x3,  1,    2x2x1, 1, f32, channels_last, "
      "fwd+dgrad+wgrad\n",
      "strides");
  std::vector<Case> cases;
  for (const tools::Workload& row : rows) {
    for (const std::string_view algorithm : {"folded", "unrolled"}) {
      cases.push_back({.name = row.name + "-" + row.pass,
                       .call = {row.problem, {.alpha = 0.5, .beta = 2}},
                       .seed = cases.size(),
                       .edit = plant_non_finite,
                       .algorithm = algorithm});
    }
  }
  run_suite(cases);
}

void run_rewritten(std::string_view algorithm, std::string_view table) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(table, "rows")) {
    cases.push_back({.name = fmt::format("{} {}", row.name, row.pass),
                     .call = {row.problem},
                     .fill = Fill::kGaussian,
                     .seed = cases.size(),
                     .edit = plant_non_finite,
                     .algorithm = algorithm});
  }
  run_suite(cases);
}

TEST(ConvSuite, AFewChannelsAreStackedAsPlanes) {
  run_rewritten(
      "stacked",
      "name,   n, c,  k,  input, filter, stride, pad, groups, dtype, layout,         passes\n"
      "rgb,    2, 3,  16, 13x18, 7,      2,      3,   1,      f32,   channels_first, "
      "fwd_bias_relu+dgrad+wgrad\n"
      "pixels, 2, 3,  12, 9x10,  3,      1,      1,   1,      f32,   channels_last,  "
      "fwd_bias_residual+dgrad+wgrad\n"
      "groups, 2, 12, 15, 7x9,   3,      1,      1,   3,      f32,   channels_first, "
      "fwd_scale+dgrad+wgrad\n"
      "slices, 1, 16, 8,  6x7,   3,      2,      1,   2,      f32,   channels_last,  "
      "fwd+dgrad+wgrad\n"
      "stereo, 2, 2,  8,  301,   8,      4,      2,   1,      f32,   channels_first, "
      "fwd+dgrad+wgrad\n");
}

TEST(ConvSuite, OneImagesDataGradientRunsAsAFilterGradient) {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device || device->arch.major < 8) GTEST_SKIP() << "no GPU with TF32";
  run_rewritten("matmul",
                "name,  n, c,   k,    input, filter, dtype, layout,         passes\n"
                "deep,  1, 136, 1000, 6x6,   1,      tf32,  channels_first, dgrad\n"
                "odd,   1, 70,  300,  7x7,   1,      tf32,  channels_first, dgrad\n"
                "small, 1, 5,   1,    2x3x2, 1,      tf32,  channels_first, dgrad\n");
}

TEST(ConvSuite, ABatchIsJoinedWhereTheFilterIsLarger) {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device || device->arch.major < 8) GTEST_SKIP() << "no GPU with TF32";
  run_rewritten("matmul",
                "name,   n, c,   k,   input, filter, dtype, layout,         passes\n"
                "pixels, 3, 136, 200, 5x7,   1,      tf32,  channels_last,  dgrad+dgrad_bias_relu\n"
                "planes, 2, 72,  300, 4x6,   1,      tf32,  channels_first, dgrad+dgrad_residual\n"
                "odd,    3, 67,  45,  1x3x3, 1,      tf32,  channels_first, dgrad\n"
                "image,  1, 40,  72,  3x3,   1,      tf32,  channels_first, dgrad_bias\n"
                "single, 1, 50,  64,  13,    1,      tf32,  channels_last,  dgrad\n"
                "points, 7, 32,  96,  1x1,   1,      tf32,  channels_last,  dgrad_scale\n");
}

TEST(ConvSuite, GroupsOfF32AreCopiedToNhwc) {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device || device->arch.major != 9) GTEST_SKIP() << "no Hopper GPU";
  run_rewritten(
      "to_nhwc",
      "name,   c,  k,  input, filter, stride, pad, groups, dtype, layout,         n, passes\n"
      "tf32,   72, 80, 9x10,  3,      1,      1,   2,      tf32,  channels_first, 2, wgrad\n"
      "ragged, 33, 21, 7x7,   1,      2,      0,   1,      tf32,  channels_last,  2, wgrad\n"
      "strict, 40, 48, 9x11,  3,      2,      1,   2,      f32,   channels_first, 2, "
      "fwd_bias_relu+dgrad+wgrad\n");
}

// The boxes of a group's last channels run on into the next group, which here is all NaNs.
TEST(ConvSuite, WideGroupsKeepTheirNansApart) {
  const std::vector<tools::Workload> rows = tools::parse_table(
      "name,           n, c,   k,   input, filter, stride, pad, groups, dtype, layout, passes\n"
      "im2col,         2, 144, 240, 5x6,   3,      2,      1,   3, f16,  channels_last, fwd+dgrad\n"
      "im2col,         1, 120, 72,  5x6,   3,      1,      1,   3, tf32, channels_last, fwd\n"
      "to_nhwc:im2col, 2, 216, 264, 5x6,   3,      2,      1,   3, f16,  channels_last, "
      "fwd_bias_residual+dgrad\n"
      "to_nhwc:im2col, 1, 201, 210, 4x5,   3,      1,      1,   3, tf32, channels_first, "
      "fwd+dgrad_bias\n"
      "split:im2col,   2, 60,  51,  5x6,   3,      2,      1,   3, f32,  channels_first, "
      "fwd_bias_relu+dgrad\n"
      "split:wgrad,    2, 60,  51,  5x6,   3,      1,      1,   3, f32,  channels_first, wgrad\n"
      "split:wgrad,    1, 216, 48,  7x6,   3,      2,      1,   3, f32,  channels_last,  wgrad\n",
      "groups");
  const std::optional<DeviceInfo> device = suite_device();
  if (!device || device->arch.major != 9) GTEST_SKIP() << "no Hopper GPU";
  const auto spoil_second_group = [](HostData& data) {
    for (HostTensor* factor : factors_of(data)) {
      const Dims& shape = factor->layout().shape;
      const int axis =
          factor == factors_of(data)[1] && data.call.problem.pass != Pass::kBackwardFilter ? 0 : 1;
      for (std::int64_t i = 0; i < shape.product(); ++i) {
        const Dims index = conv::unravel(i, shape);
        if (index[axis] * 3 / shape[axis] == 1) factor->set(index, NAN);
      }
    }
  };
  std::vector<Case> cases;
  for (const tools::Workload& row : rows) {
    const std::string_view name = row.name;
    cases.push_back({.name = fmt::format("{} {} {}", name, row.pass, cases.size()),
                     .call = {row.problem},
                     .fill = Fill::kGaussian,
                     .edit = spoil_second_group,
                     .algorithm = name.substr(0, name.find(':')),
                     .trait = name});
  }
  run_suite(cases);
}

TEST(ConvSuite, RewritesNest) {
  const std::vector<tools::Workload> rows = tools::parse_table(
      "name,            n, c, k,  input, filter, stride, pad, dtype, layout,         passes\n"
      "folded:unrolled, 2, 3, 32, 18x20, 7,      2,      3,   f32,   channels_first, dgrad_bias\n"
      "unrolled:planar, 4, 1, 40, 6000,  32,     8,      4,   f16,   channels_first, dgrad_bias\n",
      "nested");
  const std::optional<DeviceInfo> device = suite_device();
  if (!device || device->arch.major != 9) GTEST_SKIP() << "no Hopper GPU";
  std::vector<Case> cases;
  for (const tools::Workload& row : rows) {
    const std::string_view name = row.name;
    cases.push_back({.name = row.name,
                     .call = {row.problem},
                     .algorithm = name.substr(0, name.find(':')),
                     .trait = name});
  }
  run_suite(cases);
}

TEST(ConvSuite, DepthwiseKernelsStoreWholeVectorsOfF32Sums) {
  const std::vector<tools::Workload> rows = tools::parse_table(
      "name,               n, c, k, groups, input, filter, pad, padding_mode, layout, passes\n"
      "gathered:banded,    1, 8, 8, 8,      10x26, 7,      3,   reflect, channels_first, dgrad\n"
      "gathered:depthwise, 1, 8, 8, 8,      10x26, 7,      3,   reflect, channels_first, dgrad\n",
      "sums");
  const std::optional<DeviceInfo> device = suite_device();
  if (!device || device->arch.major < 8) GTEST_SKIP() << "no GPU with mma.sync";
  std::vector<Case> cases;
  cases.reserve(rows.size());
  for (const tools::Workload& row : rows) {
    cases.push_back(
        {.name = row.name, .call = {row.problem}, .algorithm = "gathered", .trait = row.name});
  }
  run_suite(cases);
}

std::vector<Case> split_cases(std::string_view rows, std::string_view name,
                              const std::function<void(HostData&)>& edit) {
  const std::optional<DeviceInfo> device = suite_device();
  const std::string table =
      fmt::format("name, n, c, k, input, filter, pad, dtype, layout, passes\n{}", rows);
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(table, "strict")) {
    for (const std::string_view algorithm : {"split", "split_mma"}) {
      if (device && algorithm == "split" && device->arch.major != 9) continue;
      cases.push_back({.name = fmt::format("{}-{}-{}", row.name, row.pass, name),
                       .call = {row.problem},
                       .fill = Fill::kGaussian,
                       .edit = edit,
                       .algorithm = algorithm});
    }
  }
  return cases;
}

TEST(ConvSuite, SplitValuesKeepTheRangeOfF32) {
  const auto scaled = [](double first, double second) {
    return [=](HostData& data) {
      change_values(*factors_of(data)[0], [&](double v) { return v * first; });
      change_values(*factors_of(data)[1], [&](double v) { return v * second; });
    };
  };
  const std::pair<std::string_view, std::function<void(HostData&)>> edits[] = {
      {"subnormal", scaled(1e-42, 1e25)},
      {"subnormal_second", scaled(1e20, 1e-39)},
      {"tiny_products", scaled(1e-18, 1e-18)},
      {"huge_products", scaled(1e18, 1e17)},
      {"largest",
       [&](HostData& data) {
         scaled(1, 1e-3)(data);
         plant(*factors_of(data)[0], {0x1.fffffep127, -0x1.ffp111});
       }},
      {"non_finite", plant_non_finite}};
  std::vector<Case> cases;
  for (const auto& [name, edit] : edits) {
    std::ranges::copy(
        split_cases("small, 1, 20, 17, 5x6, 3, 1, f32, channels_first, fwd+wgrad\n", name, edit),
        std::back_inserter(cases));
  }
  run_suite(cases);
}

// With one term in a sum, the bound leaves no room for a missing product.
TEST(ConvSuite, SplitValuesKeepEveryBit) {
  run_suite(
      split_cases("single, 1, 40, 24, 1x1, 1, 0, f32, channels_last, wgrad\n"
                  "short, 2, 16, 16, 9x9, 1, 0, f32, channels_last, fwd+dgrad\n",
                  "gaussian", {}));
}

}  // namespace
}  // namespace kiln::testing
