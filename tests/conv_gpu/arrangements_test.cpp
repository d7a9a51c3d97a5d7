#include <fmt/format.h>
#include <gtest/gtest.h>

#include "conv_gpu/random_case.h"
#include "formats/table.h"

// What Hopper's persistent kernels fuse depends on how their warps and clusters are arranged.
namespace kiln::testing {
namespace {

// A row's suite is its algorithm, and its name what the candidate's must contain. `{0}` is a size
// that gives each CTA several tiles.
void run_arranged(std::string_view rows,
                  std::string_view last_columns = "prologue,statistics,channel_norm,k1") {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device || device->arch.major != 9) GTEST_SKIP() << "no Hopper GPU";
  const std::vector<tools::Workload> table = tools::parse_table(
      fmt::format("suite,name,n,c,k,input,filter,stride,pad,dtype,passes,{}\n", last_columns) +
          fmt::format(fmt::runtime(rows), 5 * device->sm_count + 3),
      "arrangements");
  std::vector<Case> cases;
  for (const tools::Workload& row : table) {
    cases.push_back({.name = fmt::format("row{}", cases.size()),
                     .call = {row.problem},
                     .fill = tools::Fill::kGaussian,
                     .seed = cases.size(),
                     .algorithm = row.suite,
                     .trait = row.name});
    if (row.problem.statistics) move_mean_far(cases.back());
  }
  run_suite(cases);
}

TEST(ConvArrangements, TilesThatShareASlotAddUpTheirStatistics) {
  run_arranged(
      "halo,   pingpong/patch, 2, 16,  72,  {0}x61, 3, 1, 1, f16,  fwd_bias_residual,, image\n"
      "halo,   share_rows,     3, 16,  128, {0}x19, 3, 1, 1, bf16, fwd_bias,,          channel\n"
      "halo,   split,          1, 256, 40,  5x7,    3, 1, 1, f16,  fwd_bias,,          image\n"
      "im2col, share_columns,  2, 16,  128, {0}x45, 1, 1, 0, f16,  fwd_bias,,          image\n"
      "im2col, pingpong,       2, 24,  16,  {0}x401, 3, 2, 1, f16,  dgrad_bias,,        image\n"
      "im2col, fused,          2, 16,  32,  {0}x31, 1, 1, 0, f16,  fwd_bias,,          image,, "
      "136\n");
}

TEST(ConvArrangements, TransformersLeaveThePaddingAndFollowTheImage) {
  run_arranged(
      "halo,   transform2, 2,   72,  16, {0}x19, 3, 1, 1, bf16, fwd,   a_b_image_silu\n"
      "halo,   transform6, 2,   20,  16, 3x9x11, 3, 1, 1, tf32, dgrad, a_b_leaky_relu\n"
      "im2col, transform7, {0}, 136, 24, 5x7,    1, 1, 0, f16,  fwd,   a_image\n"
      "im2col, transform3, 3,   24,  16, 9x11,   3, 2, 1, f16,  fwd,   b_image_sigmoid\n");
}

TEST(ConvArrangements, ANormSeesEveryConsumersChannels) {
  run_arranged(
      "halo,   pingpong, 1, 16,  96,  {0}x29, 3, 1, 1, bf16, fwd_bias_residual,,, l2_weight_silu\n"
      "im2col, wg3,      1, 16,  184, {0}x29, 1, 1, 0, f16,  fwd_residual,,,      layer_bias\n"
      "im2col, split,    1, 256, 40,  5x7,    3, 1, 1, f16,  fwd,,,               rms_inplace\n");
}

// A CTA makes several laps of its ring. With 5 tiles of channels, it doesn't stay with one.
TEST(ConvArrangements, AFilterStaysInTheRingOnlyWhileItsChannelsDo) {
  run_arranged(
      "im2col, pingpong/share_rows,       1, 16, 128, {0}x600, 1, 1, 0, f16, fwd, channels_last\n"
      "im2col, 64x,                       1, 16, 320, {0}x200, 1, 1, 0, f16, fwd, channels_last\n"
      "pointwise, pingpong/share_columns, 1, 32, 16,  {0}x800, 1, 1, 0, f16, dgrad, "
      "channels_first\n",
      "layout");
}

// The workspace's padding holds NaNs, which no MMA may read.
TEST(ConvArrangements, ALongLayerReadsAPaddedCopyOfItsFilter) {
  run_arranged(
      "halo, pingpong,   1, 48, 48,  {0}x14x14, 3, 1, 1, f16, fwd+dgrad\n"
      "im2col, pingpong, 1, 80, 128, {0}x170,   3, 1, 1, f16, fwd\n");
}

TEST(ConvArrangements, HaloSkipsOnlyPlanesOfPadding) {
  run_arranged(
      "halo, share_rows, 1, 72,  128, 3x9x17, 3x1x3, 1, 2x0x1:0x0x1, f16, fwd+dgrad\n"
      "halo, split,      1, 136, 32,  2x4x7,  3x1x3, 1, 4x0x1:3x0x1, f16, fwd\n"
      "halo, pingpong,   2, 264, 32,  4x9x17, 3x1x3, 1, 1x0x1,       f16, fwd\n");
}

}  // namespace
}  // namespace kiln::testing
