#include <fmt/format.h>
#include <gtest/gtest.h>

#include <array>
#include <fstream>

#include "formats/table.h"
#include "kiln/conv/algorithms.h"
#include "verify/host_data.h"

namespace kiln::tools {
namespace {

// Layers of real models, spread over the table, which take the types, layouts and passes in turn.
std::vector<Workload> surveyed_layers() {
  constexpr std::array kTypes = {"f16", "tf32", "f32"}, kPasses = {"fwd", "dgrad", "wgrad"};
  constexpr std::array kLayouts = {"channels_first", "channels_last"};
  std::ifstream file("tools/bench/workloads/layers.csv");
  std::string table, line;
  std::getline(file, table);
  table += ",dtype,layout,passes\n";
  for (std::size_t row = 0; std::getline(file, line); ++row) {
    if (row % 19 != 0) continue;
    table += fmt::format("{},{},{},{}\n", line, kTypes.at(row % 3), kLayouts.at(row % 2),
                         kPasses.at(row / 3 % 3));
  }
  return parse_table(table, "layers");
}

TEST(Survey, DirectIsNeverTheDefaultForRealWork) {
  constexpr double kRealWork = 1e6;  // multiply-adds
  std::vector<Workload> workloads = surveyed_layers();
  ASSERT_GT(workloads.size(), 200);
  std::ranges::move(read_table("tools/bench/workloads/cliffs.csv"), std::back_inserter(workloads));
  const char* const kEmptyTaps =
      "n,c,k,input,filter,stride,dtype,layout,passes\n"
      "16,512,4096,7x7,7,1,f32,channels_first,dgrad\n"
      "8,3,768,224x224,32,32,f32,channels_first,dgrad\n"
      "2,1,1026,64000,1024,256,f64,channels_first,dgrad\n";
  std::ranges::move(parse_table(kEmptyTaps, "rows"), std::back_inserter(workloads));

  const DeviceInfo device = DeviceInfo::named("h100");
  for (const Workload& workload : workloads) {
    if (multiply_adds(workload.problem) < kRealWork) continue;
    const std::string name = conv::rank(workload.problem, device).at(0).name;
    EXPECT_EQ(name.find("direct:"), std::string::npos) << describe(workload.problem);
  }
}

}  // namespace
}  // namespace kiln::tools
