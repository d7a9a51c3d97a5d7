#include <gtest/gtest.h>

#include "conv_gpu/suite.h"
#include "formats/table.h"

// Layers chosen for the edges of each algorithm, which random problems seldom reach.
namespace kiln::testing {
namespace {

using conv::Pass;
using conv::Problem;
using conv::Tensor;
using tools::Fill;

// Each row exactly, on integers, and then on real numbers with a NaN to contain.
void run_rows(std::string_view algorithm, std::string_view table) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(table, std::string(algorithm))) {
    for (int round = 0; round < 2; ++round) {
      cases.push_back({.name = row.name + "-" + row.pass,
                       .call = {row.problem},
                       .fill = round == 0 ? Fill::kIntegers : Fill::kGaussian,
                       .seed = cases.size(),
                       .plant_nan = round == 1,
                       .algorithm = algorithm});
    }
  }
  run_suite(cases);
}

// A sum kept in fp16 would stall at 2,048.
TEST(ConvSuite, SumsOf8192Ones) {
  std::vector<Case> cases;
  for (const tools::Workload& row :
       tools::parse_table("name,       n, c,    k,    input, filter, groups, layout, passes\n"
                          "pointwise,  2, 8192, 64,   8x8,   1,   1,  channels_last,  fwd\n"
                          "window,     2, 2048, 64,   9x9,   2,   1,  channels_last,  fwd\n"
                          "planar,     2, 2048, 64,   9x9,   2,   1,  channels_first, fwd\n"
                          "pointwise,  2, 64,   8192, 8x8,   1,   1,  channels_last,  dgrad\n"
                          "window,     2, 64,   2048, 9x9,   2,   1,  channels_last,  dgrad\n"
                          "dense,      8, 64,   64,   34x34, 3,   1,  channels_last,  wgrad+bgrad\n"
                          "planar,     8, 64,   64,   34x34, 3,   1,  channels_first, wgrad+bgrad\n"
                          "grouped,    8, 64,   64,   34x34, 3,   8,  channels_last,  wgrad\n"
                          "depthwise,  8, 64,   64,   34x34, 3,   64, channels_last,  wgrad\n",
                          "ones")) {
    const Case test{row.name + "-" + row.pass, {row.problem}, Fill::kOnes, cases.size()};
    const Tensor output = conv::output_of(row.problem);
    Dims middle;
    for (const std::int64_t size : output.shape) middle.push_back(size / 2);
    const tools::HostData data = tools::HostData::generate(test.call, test.fill, 0);
    const conv::ReferenceValue sum = data.reference().at({&middle, 1})[0];
    ASSERT_EQ(sum.value, 8192) << test.name;
    ASSERT_EQ(sum.error, 0) << test.name;
    cases.push_back(test);
  }
  run_suite(cases);
}

// Rows that start anywhere, runs of pixels in a thread, and a stride's two phases stored together.
TEST(ConvSuite, PlanarAtEachAlignment) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "name,     n, c,  k,  input, filter, stride, pad, dtype, layout,         passes\n"
           "odd,      3, 40, 24, 301,   5,      1,      2,   f16,   channels_first, fwd+dgrad\n"
           "far,      2, 16, 40, 150,   3,      2,      11,  bf16,  channels_first, fwd+dgrad\n"
           "short,    9, 36, 20, 5x7,   1,      1,      0,   tf32,  channels_first, fwd+dgrad\n"
           "padded,   7, 20, 20, 21,    3,      1,      1,   tf32,  channels_first, fwd\n"
           "image,    3, 24, 24, 9x13,  3,      1,      1,   f16,   channels_first, fwd+dgrad\n"
           "volume,   2, 16, 16, 5x7x19, 3,     2,      2,   bf16,  channels_first, fwd+dgrad\n"
           "runs,     3, 24, 40, 12x20, 1,      1,      0,   f16,   channels_first, fwd+dgrad\n"
           "words,    3, 24, 40, 6x10,  1,      1,      0,   tf32,  channels_first, fwd\n"
           "shifted,  2, 32, 24, 9x14,  3,      1,      1,   bf16,  channels_first, fwd\n"
           "halves,   2, 24, 32, 9x24,  3,      2,      1,   f16,   channels_first, dgrad\n"
           "unpadded, 2, 24, 16, 8x14,  4,      2,      0,   tf32,  channels_first, dgrad\n"
           "skip,     2, 40, 24, 6x16,  1,      2,      0,   tf32,  channels_first, dgrad\n",
           "planar")) {
    for (int round = 0; round < 3; ++round) {
      cases.push_back({.name = row.name + "-" + row.pass,
                       .call = {row.problem},
                       .seed = cases.size(),
                       .algorithm = "planar"});
    }
  }
  run_suite(cases);
}

// A warp's pixels run on from one line into the next, in vectors of each length.
TEST(ConvSuite, PlanarInterleavesPhases) {
  std::vector<Case> cases;
  for (
      const tools::Workload& row : tools::parse_table(
          "name,   n, c,  k,  input,  filter, stride, pad, dilation, dtype, layout,         "
          "passes\n"
          "five,   2, 40, 24, 1000,   10,     5,      3,   1,        f16,   channels_first, dgrad\n"
          "eight,  2, 24, 32, 1204,   16,     8,      4,   1,        bf16,  channels_first, dgrad\n"
          "odd,    3, 20, 16, 9x23,   3,      2,      1,   1,        f16,   channels_first, dgrad\n"
          "image,  3, 72, 16, 10x18,  5,      3,      2,   1,        tf32,  channels_first, dgrad\n"
          "gaps,   2, 16, 24, 3x9x28, 2,      1x2x4,  0,   2,        bf16,  channels_first, "
          "dgrad\n",
          "planar")) {
    for (int round = 0; round < 3; ++round) {
      tools::Call call{row.problem};
      if (round > 0) {
        call.problem.epilogue.residual = row.problem.x;
        call.scalars.beta = 2;
      }
      cases.push_back({.name = row.name,
                       .call = call,
                       .seed = cases.size(),
                       .algorithm = "planar",
                       .trait = "interleaved"});
    }
  }
  run_suite(cases);
}

// Results, and z, pass through shared memory in pieces, of which the last may be short.
TEST(ConvSuite, PlanarStagesRowsOfPixels) {
  run_rows("planar",
           "name,  n, c,  k,  input, filter, stride, pad, dtype, layout,         passes\n"
           "down,  3, 16, 72, 9x32,  3,      2,      1,   f16,   channels_first, fwd_residual\n"
           "pairs, 3, 16, 20, 9x12,  3,      2,      1,   bf16,  channels_first, fwd_residual\n"
           "words, 2, 16, 40, 7x20,  3,      1,      1,   tf32,  channels_first, fwd_residual\n"
           "stem,  2, 3,  24, 20x48, 5,      2,      2,   f16,   channels_first, fwd_bias_relu\n");
}

// dy comes in vectors of 2 to 16 bytes, which may run on from one row into the next.
constexpr std::string_view kAlignments =
    "name,   n, c,   k,   input, filter, stride, pad,   dilation, flip, dtype, layout, passes\n"
    "odd,    9, 40,  80,  7x9,   3,      1,      1,       1,   0, tf32, channels_first, wgrad\n"
    "halves, 5, 24,  72,  7x9,   3,      1,      1,       1,   1, bf16, channels_first, wgrad\n"
    "single, 9, 40,  136, 14x14, 3,      2,      1,       1,   0, f16,  channels_first, wgrad\n"
    "flat,   5, 72,  48,  12x10, 3x4,    1,      1,       1,   1, f16,  channels_first, wgrad\n"
    "wide,   2, 32,  200, 9x152, 3,      1,      1,       1,   0, bf16, channels_first, wgrad_f32\n"
    "uneven, 3, 24,  136, 10x18, 2x4,    1,      0x5:3x1, 3x2, 1, f16,  channels_first, wgrad\n"
    "down,   4, 80,  64,  13x20, 3,      2,      1,       1,   0, bf16, channels_first, wgrad\n"
    "skip,   6, 200, 136, 12x8,  1,      2,      0,       1,   0, tf32, channels_first, wgrad\n"
    "line,   2, 32,  64,  502,   11,     1,      25,      5,   0, f16,  channels_first, wgrad\n"
    "volume, 2, 32,  32,  5x6x8, 3,      2x1x1,  1,       1,   1, tf32, channels_first, wgrad\n";

TEST(ConvSuite, PickedAtEachAlignment) { run_rows("picked", kAlignments); }
TEST(ConvSuite, PlanarWgradAtEachAlignment) { run_rows("planar_wgrad", kAlignments); }

// Shifted streams wrap round their ring, and a tensor's last block overlaps the one before.
TEST(ConvSuite, TurnedRunsThroughRowsAndImages) {
  run_rows("turned",
           "name,    n, c,   k,   input,  filter, stride, pad,     dilation, groups, flip, dtype, "
           "layout, passes\n"
           "odd,     9, 72,  80,  7x9,    3,      1,      1,       1,        1,      0,    f16,  "
           "channels_first, wgrad\n"
           "wide,    2, 64,  64,  9x75,   3,      1,      1,       1,        1,      1,    bf16, "
           "channels_first, wgrad_f32\n"
           "five,    3, 24,  40,  11x13,  5,      1,      2,       1,        1,      0,    f16,  "
           "channels_first, wgrad\n"
           "uneven,  3, 48,  136, 10x17,  2x4,    1,      0x5:3x1, 3x2,      1,      1,    f16,  "
           "channels_first, wgrad\n"
           "down,    4, 80,  200, 13x11,  3,      2,      1,       1,        1,      0,    bf16, "
           "channels_first, wgrad\n"
           "point,   9, 200, 136, 7x7,    1,      1,      0,       1,        1,      0,    f16,  "
           "channels_first, wgrad\n"
           "line,    2, 32,  64,  501,    11,     1,      25,      5,        1,      0,    f16,  "
           "channels_first, wgrad\n"
           "volume,  2, 32,  32,  5x6x7,  3,      2x1x1,  1,       1,        1,      1,    f16,  "
           "channels_first, wgrad\n"
           "grouped, 4, 144, 96,  9x10,   3,      1,      1,       1,        2,      0,    bf16, "
           "channels_first, wgrad\n");
}

// Tiles stick out of the channels and of the last image, and a copy's channels are padded.
TEST(ConvSuite, ToNhwcCopiesPartsOfTiles) {
  run_rows(
      "to_nhwc",
      "name,   n, c,  k,   input, filter, stride, pad, groups, dtype, layout,         passes\n"
      "odd,    3, 70, 19,  7x9,   3,      2,      1,   1,      f16,   channels_first, wgrad\n"
      "volume, 2, 32, 128, 3x4x5, 1,      1,      0,   2,      bf16,  channels_first, wgrad\n"
      "skip,   2, 40, 20,  7x6,   1x3,    2,      1,   1,      f16,   channels_first, "
      "fwd_bias_residual+dgrad\n"
      "padded, 2, 18, 21,  5x5,   3,      1,      1,   1,      tf32,  channels_last,  fwd+dgrad\n");
}

// A channels-first filter is then read, or written, as it lies.
TEST(ConvSuite, UnrolledTakesFewPixelsAtShortStrides) {
  run_rows("unrolled",
           "name,   n, c,  k,  input, filter, stride, pad, dtype, layout,         passes\n"
           "few,    1, 24, 40, 5x4,   3,      1,      1,   f16,   channels_first, fwd+dgrad+wgrad\n"
           "planes, 3, 20, 24, 7x7,   1,      1,      0,   tf32,  channels_last,  wgrad\n");
}

// A group's last tile runs on into the next group's filter.
TEST(ConvSuite, Im2colTakesWideGroups) {
  run_rows("im2col",
           "name, n, c,   k,   input, filter, stride, pad, groups, passes\n"
           "wide, 2, 144, 240, 7x9,   3,      2,      1,   3,      fwd_bias_residual+dgrad\n");
}

// Each group's last box runs on into the next group.
TEST(ConvSuite, WgradTakesWideGroups) {
  run_rows("wgrad",
           "name, n, c,   k,   input, filter, pad, groups, passes\n"
           "wide, 3, 216, 120, 7x9,   3,      1,   3,      wgrad\n");
}

// Blocks of pixels that end with an image or past the batch, and each way that the filter can lie.
TEST(ConvSuite, PointwiseRunsThroughImages) {
  run_rows("pointwise",
           "name,  n, c,   k,   input, filter, dtype, layout,         passes\n"
           "wide,  3, 136, 328, 12x14, 1,      f16,   channels_first, fwd_residual+dgrad\n"
           "thin,  5, 16,  24,  8,     1,      bf16,  channels_first, fwd_bias_relu+dgrad\n"
           "odd,   2, 75,  43,  2x6x6, 1,      f16,   channels_first, fwd_bias_relu+dgrad\n");
}

// Channels that end within either square of a block, and pixels within a step.
TEST(ConvSuite, WgradTransposesTf32) {
  run_rows("wgrad",
           "name,   n, c,   k,  input, filter, stride, pad, groups, dtype, passes\n"
           "flat,   3, 140, 84, 7x9,   1,      1,      0,   1,      tf32,  wgrad\n"
           "window, 2, 72,  40, 9x11,  3,      2,      1,   2,      tf32,  wgrad\n");
}

// As from unfolding a signal: each channel is the one before it, a pixel later.
TEST(ConvSuite, InputsWhoseChannelsOverlap) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "name,      n, c,  k,  input, filter, pad, groups, layout,         passes\n"
           "line,      2, 32, 32, 64,    3,      1,   1,      channels_first, "
           "fwd_residual+dgrad+wgrad\n"
           "pointwise, 2, 32, 32, 8x16,  1,      0,   1,      channels_first, fwd_residual+wgrad\n"
           "depthwise, 2, 16, 16, 8x16,  5,      2,   16,     channels_first, fwd_residual+wgrad\n",
           "overlap")) {
    Problem problem = row.problem;
    if (problem.pass != Pass::kBackwardData) problem.x.strides[1] = 1;
    if (problem.pass != Pass::kForward) problem.y.strides[1] = 1;
    if (auto& z = problem.epilogue.residual) z->strides[1] = 1;
    cases.push_back({.name = row.name + "-" + row.pass, .call = {problem}, .seed = cases.size()});
  }
  run_suite(cases);
}

// Rows in vectors of each length, halos that start anywhere in one, and bundles left part empty.
TEST(ConvSuite, NarrowTransposesChannelsFirstRows) {
  run_rows("narrow",
           "name,   n, c,  k,  input,  filter, stride, pad, groups, dtype, layout,         passes\n"
           "eights, 3, 48, 48, 9x24,   3,      1,      1,   6,      f16,   channels_first, "
           "fwd_residual+dgrad+wgrad\n"
           "pairs,  3, 20, 20, 6x14,   5,      1,      2,   5,      bf16,  channels_first, "
           "fwd+dgrad+wgrad\n"
           "odd,    5, 64, 48, 7x7,    3,      1,      1,   2,      f16,   channels_first, "
           "fwd+dgrad+wgrad\n"
           "down,   2, 72, 72, 10x24,  3,      2,      1,   3,      bf16,  channels_first, "
           "fwd+dgrad+wgrad\n"
           "skip,   2, 30, 18, 6x36,   1,      3,      0,   3,      f16,   channels_first, "
           "fwd+dgrad+wgrad\n"
           "line,   2, 32, 64, 700,    7,      1,      3,   4,      f16,   channels_first, "
           "fwd+dgrad+wgrad\n"
           "volume, 2, 16, 16, 4x5x12, 3,      1,      1,   2,      tf32,  channels_first, "
           "fwd+dgrad+wgrad\n");
}

// A lane's channels depend on the size of a slot, which x and dy needn't share.
TEST(ConvSuite, NarrowFilterGradientInTf32) {
  run_rows("narrow",
           "name,  n, c,  k,  input, filter, stride, pad, groups, dtype, layout,         passes\n"
           "fours, 3, 16, 16, 9x21,  3,      1,      1,   4,      tf32,  channels_last,  wgrad\n"
           "many,  3, 96, 96, 6x14,  3,      1,      1,   12,     tf32,  channels_first, wgrad\n"
           "more,  5, 16, 64, 7x7,   3,      1,      1,   1,      tf32,  channels_last,  wgrad\n"
           "fewer, 2, 96, 24, 10x23, 3,      2,      1,   2,      tf32,  channels_last,  wgrad\n"
           "line,  2, 30, 60, 701,   7,      1,      3,   3,      tf32,  channels_first, wgrad\n");
}

// Four groups share each MMA, and the tiles of a larger image hang over this one's edges.
TEST(ConvSuite, NarrowKeepsANanToItsGroupAndWindow) {
  const std::vector<tools::Workload> rows = tools::parse_table(
      "name,    n, c,  k,  input, filter, pad, groups, layout,        passes\n"
      "planned, 8, 16, 16, 32x32, 3,      1,   4,      channels_last, fwd+dgrad+wgrad\n"
      "small,   2, 16, 16, 1x1,   3,      1,   4,      channels_last, fwd+dgrad+wgrad\n",
      "nan");
  std::vector<Case> cases;
  cases.reserve(3);
  for (std::size_t pass = 0; pass < 3; ++pass) {
    cases.push_back({.name = rows[pass].pass,
                     .call = {rows[3 + pass].problem},
                     .fill = Fill::kGaussian,
                     .seed = pass,
                     .options = {.runtime_shapes = true},
                     .planned = rows[pass].problem,
                     .plant_nan = true,
                     .algorithm = "narrow"});
  }
  run_suite(cases);
}

// No run divides these outputs, and most of x is near an edge, where the runs stick out.
TEST(ConvSuite, DepthwiseKeepsANanToTheTapsThatMeetIt) {
  std::vector<Case> cases;
  for (const tools::Workload& row :
       tools::parse_table("name,  n, c,  k,  input, filter, groups, layout,         passes\n"
                          "last,  8, 16, 16, 17x19, 7,      16,     channels_last,  wgrad\n"
                          "first, 8, 16, 16, 15x17, 5,      16,     channels_first, wgrad\n",
                          "edges")) {
    for (int round = 0; round < 3; ++round) {
      cases.push_back({.name = row.name,
                       .call = {row.problem},
                       .seed = cases.size(),
                       .plant_nan = true,
                       .algorithm = "depthwise"});
    }
  }
  run_suite(cases);
}

// A filter bank's gradient, where each of a group's input channels has a filter of its own.
TEST(ConvSuite, LinesSpreadOneChannelOverSeveral) {
  std::vector<Case> cases;
  for (const tools::Workload& row : tools::parse_table(
           "name,    n, c,  k, input, filter, pad, groups, dtype, layout,         passes\n"
           "grouped, 1, 4,  2, 16,    3,      1,   2,      f32,   channels_first, dgrad\n"
           "head,    2, 64, 1, 200,   1,      0,   1,      f32,   channels_last,  dgrad\n",
           "lines")) {
    cases.push_back({.name = row.name, .call = {row.problem}, .seed = cases.size()});
  }
  run_suite(cases);
}

TEST(ConvSuite, NarrowTakesLongFilters) {
  run_rows("narrow",
           "name,  n, c,  k,  input, filter, stride, pad, groups, dtype, layout,         passes\n"
           "down,  2, 16, 32, 600,   41,     4,      20,  2,      f16,   channels_first, "
           "fwd+dgrad+wgrad\n"
           "fours, 2, 16, 16, 301,   37,     2,      18,  4,      tf32,  channels_last,  "
           "fwd+dgrad+wgrad\n"
           "even,  1, 32, 32, 150,   128,    1,      64,  2,      bf16,  channels_last,  "
           "fwd+dgrad+wgrad\n");
}

TEST(ConvSuite, DepthwiseTakesLongAndSparseFilters) {
  run_rows("depthwise",
           "name, n, c, k, input, filter, pad, dilation, groups, dtype, layout,         passes\n"
           "long, 2, 6, 6, 200,   87,     86,  2,        6,      f16,   channels_first, "
           "fwd+dgrad+wgrad\n"
           "most, 2, 8, 8, 150,   128,    64,  1,        8,      f32,   channels_last,  "
           "fwd+dgrad+wgrad\n"
           "far,  2, 5, 5, 999,   3,      128, 128,      5,      bf16,  channels_first, "
           "fwd+dgrad+wgrad\n"
           "edge, 1, 3, 3, 1400,  3,      512, 512,      3,      f32,   channels_first, "
           "fwd+dgrad+wgrad\n");
}

// Bands of patches become images only in 2-D, where the height is cut as the width is.
TEST(ConvSuite, PatchJoinsRowsOfPatches) {
  run_rows("patch",
           "name,    n, c, k,  input,   filter, stride, dtype, layout,         passes\n"
           "bands,   2, 3, 40, 32x48,   16,     16,     f16,   channels_last,  "
           "fwd_bias_residual+dgrad+wgrad\n"
           "odd,     1, 3, 24, 28x42,   14,     14,     tf32,  channels_last,  fwd+dgrad+wgrad\n"
           "column,  3, 4, 16, 12x4,    4,      4,      bf16,  channels_last,  fwd+dgrad+wgrad\n"
           "overlap, 2, 2, 16, 11x24,   5x8,    3x8,    f16,   channels_last,  fwd+dgrad+wgrad\n"
           "video,   2, 3, 16, 4x16x16, 2x8x8,  2x8x8,  bf16,  channels_last,  fwd+dgrad+wgrad\n"
           "grey,    2, 1, 24, 32x32,   16,     16,     f16,   channels_first, fwd+dgrad+wgrad\n"
           "planes,  2, 3, 24, 18x27,   9,      9,      bf16,  channels_first, dgrad\n"
           "line,    3, 5, 16, 96,      12,     12,     tf32,  channels_first, dgrad\n");
}

TEST(ConvSuite, SwappedTurnsAHeadIntoAStem) {
  run_rows(
      "swapped",
      "name,   n, c,  k, input, filter, pad,     dilation, flip, dtype, layout,         "
      "passes\n"
      "nine,   2, 32, 3, 14x20, 9,      4,       1,        0,    f16,   channels_last,  "
      "wgrad_f32\n"
      "valid,  2, 24, 3, 13x18, 7x5,    0,       1,        1,    bf16,  channels_first, wgrad\n"
      "uneven, 3, 16, 2, 9x16,  3x2,    0x3:4x1, 2x3,      0,    tf32,  channels_first, wgrad\n"
      "line,   2, 32, 1, 500,   7,      6:0,     1,        0,    f16,   channels_first, wgrad\n"
      "strict, 2, 20, 3, 9x11,  3x2,    1,       1,        0,    f32,   channels_first, wgrad\n"
      "volume, 1, 16, 4, 4x6x8, 3,      1,       1,        1,    bf16,  channels_last,  wgrad\n");
}

}  // namespace
}  // namespace kiln::testing
