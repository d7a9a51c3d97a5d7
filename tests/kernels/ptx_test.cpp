#include <gmock/gmock.h>

#include "kernels/rig.h"

// What the compiler makes of the kernels, where a slow result would still be a right one.
namespace kiln::conv::testing {
namespace {

using Ptx = OnFakeGpu;

TEST_F(Ptx, NoVectorIsStoredAsWords) {
  const Layer groups{.x = {1, 528, 192, 192},
                     .w = {528, 264, 3, 3},
                     .window = {.stride = {2}, .pad_low = {1}, .groups = 2},
                     .layout = Layout::kChannelsFirst};
  const Layer strict{.pass = Pass::kBackwardFilter, .type = DataType::kF32};
  Layer transformed{.type = DataType::kF32}, activated{.pass = Pass::kBackwardData};
  transformed.prologue = {true, true, Per::kChannel, Activation::kRelu};
  activated.derivative = {.activation = Activation::kRelu, .from_result = true};
  const std::vector<std::pair<Layer, std::string>> cases{{groups, "to_nhwc"},
                                                         {strict, "split"},
                                                         {strict, "split_mma"},
                                                         {transformed, "source_pass"},
                                                         {activated, "derivative_pass"}};
  const auto has_fourth_word =
      ::testing::Matches(::testing::ContainsRegex(R"(st\.global\S+\s+\[%rd[0-9]+\+12\])"));

  KernelManager manager({.cache_dir = "off"});
  for (const auto& [layer, algorithm] : cases) {
    for (const KernelRef& kernel : Plan(manager, layer, on("h100", algorithm)).kernels()) {
      const std::string ptx = manager.get(kernel.pack, kernel.name)->ptx();
      ASSERT_NE(ptx.find("st.global"), std::string::npos);
      EXPECT_FALSE(has_fourth_word(ptx)) << algorithm << ": " << kernel.name;
    }
  }
}

}  // namespace
}  // namespace kiln::conv::testing
