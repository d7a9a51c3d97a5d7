#include <gtest/gtest.h>

#include <functional>

#include "conv_gpu/each_part.h"
#include "conv_gpu/random_case.h"
#include "formats/table.h"

// Problems with a prologue, a padding mode, upsampling, a channel norm, statistics, a derivative
// or a norm's backward.
namespace kiln::testing {
namespace {

// It compiles nothing, and so reaches many more problems than can be run.
TEST(ConvParts, EachProblemHasAPlanAndFallbacks) {
  KernelManager manager({.cache_dir = "off", .tune = false});
  const std::int64_t first = setting("KILN_TEST_FIRST", 0);
  for (std::int64_t seed = first; seed < first + setting("KILN_TEST_PROBLEMS", 60); ++seed) {
    Case test = random_case_with_parts(seed);
    test.options.device = DeviceInfo::named(seed % 4 == 0 ? "sm_80" : "h100");
    SCOPED_TRACE(test.name + ": " + describe(test.call.problem));
    EXPECT_NO_THROW({
      const conv::Plan plan(manager, test.call.problem, test.options);
      EXPECT_LE(plan.workspace_size(), test.options.workspace_limit);
      EXPECT_TRUE(!plan.kernels(true).empty() || test.call.problem.x.shape[0] == 0);
    });
  }
}

TEST(ConvParts, RandomProblems) {
  std::vector<Case> cases;
  const std::int64_t first = setting("KILN_TEST_FIRST", 0);
  const std::int64_t count = setting("KILN_TEST_PROBLEMS", 1000);
  for (std::int64_t seed = first; seed < first + count; ++seed)
    cases.push_back(random_case_with_parts(seed));
  std::erase_if(cases, std::not_fn(has_wanted_parts));
  run_suite(cases, Coverage::kOneAlgorithm);
}

TEST(ConvParts, RandomProblemsForEachAlgorithm) {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device) GTEST_SKIP() << "no GPU";
  run_suite(cases_with_each_part(
      *device, {.each = setting("KILN_TEST_EACH", 4), .in_each_pass = true, .most_work = 1e10}));
}

// Few and small enough for the emulator. Each part is fused in the algorithms that take it, and
// separate in the rewrites.
TEST(ConvParts, EachAlgorithmWithEachPart) {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device) GTEST_SKIP() << "no GPU";
  run_suite(
      cases_with_each_part(*device, {.each = setting("KILN_TEST_EACH", 1), .most_work = 1e7}));
}

// Each CTA takes many tiles, of several images, and merges their statistics into its own slots.
TEST(ConvParts, PersistentKernelsAtFullSize) {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device) GTEST_SKIP() << "no GPU";
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "name, n, c, k, input, filter, stride, pad, groups, dtype, passes, prologue, "
           "channel_norm, statistics, norm_groups\n"
           "image, 3, 128, 128, 150x173, 3, 1, 1, 1, f16, fwd_bias_residual, a_b_image_silu, , "
           "image_affine, 32\n"
           "batch, 37, 64, 328, 29x30, 3, 1, 1, 1, bf16, fwd, a_b_relu, , channel, 0\n"
           "video, 1, 96, 96, 5x130x141, 3, 1, 1, 1, bf16, fwd_bias_residual, , "
           "rms_weight_silu, , \n"
           "up, 3, 64, 128, 201x180, 4, 2, 1, 1, f16, dgrad_bias, b_silu, , image, 8\n"
           "grouped, 9, 128, 128, 75x81, 3, 1, 1, 8, f16, fwd, a_b_image_silu, , image, 4\n"
           "depthwise, 9, 96, 96, 83x77, 5, 1, 2, 96, bf16, fwd, a_b_silu, , image, 96\n",
           "persistent")) {
    for (const std::string_view algorithm : {"halo", "im2col", "narrow", "depthwise", "banded"}) {
      Case test{row.name, {row.problem}, tools::Fill::kGaussian};
      if (!accepts(algorithm, test, *device)) continue;
      test.algorithm = algorithm;
      for (std::int64_t round = 0; round < setting("KILN_TEST_EACH", 4); ++round) {
        test.seed = cases.size();
        cases.push_back(test);
      }
    }
  }
  run_suite(cases);
}

// Millions of values in a channel, and persistent kernels that go from one image to the next.
TEST(ConvParts, AMeanOf1000DeviationsAtFullSize) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "name,   n, c,  k,   input,    filter, pad, groups, dtype, layout,        passes, "
           "statistics, norm_groups\n"
           "image,  2, 32, 64,  512x500,  3,      1,   1,  f16,  channels_last,  fwd, image, 8\n"
           "batch,  90, 64, 128, 28x27,   1,      0,   1,  tf32, channels_last,  fwd, channel, "
           "128\n"
           "volume, 3, 32, 32,  9x60x61,  3,      1,   1,  bf16, channels_last,  fwd, image, 1\n"
           "planes, 2, 16, 16,  700x640,  3,      1,   1,  f32,  channels_first, fwd, image, 16\n"
           "lines,  5, 64, 64,  40000,    5,      2,   64, f16,  channels_last,  fwd, image, 4\n",
           "far")) {
    cases.push_back({.name = row.name, .call = {row.problem}, .seed = cases.size()});
    move_mean_far(cases.back());
  }
  run_suite(cases);
}

}  // namespace
}  // namespace kiln::testing
