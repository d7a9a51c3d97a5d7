#include <fmt/format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>

#include "conv/plan/registry.h"
#include "conv_gpu/suite.h"
#include "reference/parallel.h"
#include "verify/random_problem.h"

// Every combination of one, two and several, for each count of a convolution. A size of one hides
// a wrong stride, and makes two roles look alike, so random problems seldom tell them apart.
namespace kiln::testing {
namespace {

using conv::Layout;
using conv::Pass;
using conv::Tensor;

enum class Family {
  kImages,   // in f16, at stride 1
  kLines,    // in f32
  kPatches,  // images with a stride as large as the filter
  kFloats,   // images in f32
  kStrided,  // images at stride 3
};

Family family_for(const conv::Algorithm* algorithm) {
  if (algorithm == &conv::kWindow || algorithm == &conv::kFft) return Family::kLines;
  if (algorithm == &conv::kSplit.algorithm || algorithm == &conv::kSplitMma ||
      algorithm == &conv::kStacked.algorithm)
    return Family::kFloats;
  if (algorithm == &conv::kFolded.algorithm) return Family::kStrided;
  return algorithm == &conv::kPatch.algorithm ? Family::kPatches : Family::kImages;
}

struct Layer {
  Family family;
  Pass pass;
  Layout layout;
  std::int64_t groups, c, k, taps;
};

// "Several" is enough for the algorithms that want aligned channels, wide filters or even rows.
std::vector<Layer> all_layers() {
  std::vector<Layer> layers;
  const Dims choices{5, 4, 2, 81};
  for (std::int64_t i = 0; i < choices.product(); ++i) {
    const Dims pick = conv::unravel(i, choices), count = conv::unravel(pick[3], {3, 3, 3, 3});
    const Layer layer{static_cast<Family>(pick[0]), static_cast<Pass>(pick[1]),
                      static_cast<Layout>(pick[2]), Dims{1, 2, 3}[count[0]],
                      Dims{1, 2, 16}[count[1]],     Dims{1, 2, 24}[count[2]],
                      Dims{1, 2, 5}[count[3]]};
    // The bias gradient sees dy alone.
    if (layer.pass != Pass::kBackwardBias || (layer.c == 1 && layer.taps == 1))
      layers.push_back(layer);
  }
  return layers;
}

// `size` picks the batch and the image's side. Half of the layers have no padding where they can.
conv::Problem problem_of(const Layer& layer, std::int64_t size, std::uint64_t seed) {
  const bool is_line = layer.family == Family::kLines;
  const std::int64_t side = Dims{1, 2, 20}[size % 3];
  Dims x{Dims{1, 2, 3}[size / 3], layer.groups * layer.c, side};
  Dims w{layer.groups * layer.k, layer.c, layer.taps};
  if (!is_line) {
    x.push_back(side);
    w.push_back(layer.taps);
  }
  const bool is_cut = layer.family == Family::kPatches;
  const bool padded = side < layer.taps || (!is_cut && tools::mix(seed) % 2 == 0);
  const conv::Window window{.stride = {is_cut                             ? layer.taps
                                       : layer.family == Family::kStrided ? 3
                                                                          : 1},
                            .pad_low = {padded ? layer.taps / 2 : 0},
                            .groups = layer.groups};
  const DataType type =
      is_line || layer.family == Family::kFloats ? DataType::kF32 : DataType::kF16;
  conv::Problem problem{.pass = layer.pass,
                        .y = Tensor::packed(type, conv::output_shape(x, w, window), layer.layout)};
  if (layer.pass != Pass::kBackwardBias) {
    problem.x = Tensor::packed(type, x, layer.layout);
    problem.w = Tensor::packed(type, w, layer.layout);
    problem.window = window;
  }
  return conv::validated(problem);
}

// Compiling is nearly all of the time, so an algorithm that can read sizes at run time has them
// compiled in for only one of a layer's nine.
std::vector<Case> cases_of(const Layer& layer, std::uint64_t seed, const DeviceInfo& device) {
  constexpr std::int64_t kSizes = 9;
  std::vector<Case> cases;
  for (std::int64_t size = 0; size < kSizes; ++size) {
    for (const conv::Algorithm* algorithm : conv::kAlgorithms) {
      if (family_for(algorithm) != layer.family || serves_only_parts(algorithm->name)) continue;
      Case test{.name = fmt::format("layer{}-size{}", seed, size),
                .call = {problem_of(layer, size, seed)},
                .seed = seed,
                .options = {.runtime_shapes = true},
                .plant_nan = (seed + size) % 4 == 0,
                .algorithm = algorithm->name};
      if (tools::mix(~seed) % kSizes == static_cast<std::uint64_t>(size) ||
          !accepts(algorithm->name, test, device)) {
        test.options.runtime_shapes = false;
        if (!accepts(algorithm->name, test, device)) continue;
      }
      cases.push_back(std::move(test));
    }
  }
  return cases;
}

// Draws in turn from each algorithm and pass.
std::vector<Case> sample(std::vector<Case> all, std::size_t count, std::uint64_t seed) {
  std::map<std::pair<std::string_view, Pass>, std::vector<Case>> pools;
  for (Case& test : all) pools[{test.algorithm, test.call.problem.pass}].push_back(std::move(test));
  tools::Dice dice(seed);
  std::vector<Case> cases;
  while (cases.size() < count) {
    for (const auto& [key, pool] : pools)
      cases.push_back(pool[dice.between(0, std::ssize(pool) - 1)]);
  }
  return cases;
}

TEST(ConvSuite, Sweep) {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device) GTEST_SKIP() << "no GPU";
  const std::vector<Layer> layers = all_layers();
  std::vector<std::vector<Case>> lists(layers.size());
  conv::parallel_for(std::ssize(layers), 1, [&](std::int64_t i, std::int64_t) {
    lists[i] = cases_of(layers[i], i, *device);
  });
  std::vector<Case> cases;
  for (std::vector<Case>& list : lists) std::ranges::move(list, std::back_inserter(cases));
  for (const conv::Algorithm* algorithm : conv::kAlgorithms) {
    EXPECT_TRUE(device->arch.major != 9 || algorithm->serves == conv::Serves::kPairs ||
                serves_only_parts(algorithm->name) ||
                std::ranges::count(cases, algorithm->name, &Case::algorithm) > 0)
        << "the sweep misses " << algorithm->name;
  }
  if (const std::int64_t count = setting("KILN_TEST_SWEEP", 0); count > 0)
    cases = sample(std::move(cases), count, setting("KILN_TEST_FIRST", 0));
  run_suite(std::move(cases));
}

}  // namespace
}  // namespace kiln::testing
