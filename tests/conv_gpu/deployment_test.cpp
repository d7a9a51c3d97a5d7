#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>

#include "formats/table.h"
#include "support/gpu.h"
#include "verify/compile.h"
#include "verify/device_data.h"

namespace kiln::conv {
namespace {

// A tensor of a shape, as some view of another would lie in memory.
struct View {
  std::string_view name;
  Tensor (*make)(DataType type, Dims shape, Layout layout);
  std::size_t offset = 0;  // in elements
};

// Of a larger packed tensor.
Tensor slice(DataType type, const Dims& shape, Layout layout, const Dims& more) {
  Dims whole = shape;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) whole[axis] += more[axis];
  return {type, shape, Tensor::packed(type, whole, layout).strides};
}

const View kViews[] = {
    {"packed", [](DataType t, Dims s, Layout l) { return Tensor::packed(t, s, l); }},
    {"x[:, 3:]", [](DataType t, Dims s, Layout l) { return slice(t, s, l, {0, 3, 0, 0}); }, 3},
    {"x[:, :-3]", [](DataType t, Dims s, Layout l) { return slice(t, s, l, {0, 3, 0, 0}); }},
    {"a crop", [](DataType t, Dims s, Layout l) { return slice(t, s, l, {0, 0, 2, 3}); }},
    {"the other layout",
     [](DataType t, Dims s, Layout l) {
       return Tensor::packed(
           t, s, l == Layout::kChannelsLast ? Layout::kChannelsFirst : Layout::kChannelsLast);
     }},
    {"every other element",
     [](DataType t, Dims s, Layout l) {
       Tensor tensor = Tensor::packed(t, s, l);
       for (std::size_t axis = 0; axis < s.size(); ++axis) tensor.strides[axis] *= 2;
       return tensor;
     }},
};

// The layer on another batch and image, with its first input or else its output as a view.
Problem altered(Problem problem, const Dims& size, const View& view, bool of_output) {
  const Layout layout = problem.x.strides[1] == 1 ? Layout::kChannelsLast : Layout::kChannelsFirst;
  const Dims x{size[0], problem.x.shape[1], size[1], size[2]};
  const bool of_x = of_output == (problem.pass == Pass::kBackwardData);
  problem.x = (of_x ? view : kViews[0]).make(problem.x.type, x, layout);
  problem.y = (of_x ? kViews[0] : view)
                  .make(problem.y.type, output_shape(x, problem.w.shape, problem.window), layout);
  return validated(problem);
}

TEST(ConvDeployment, APackServesEverySizeAndViewOfItsLayers) {
  KILN_REQUIRE_GPU();
  const std::vector<tools::Workload> rows = tools::parse_table(
      "name,  n, c,  k,  input, filter, pad, dtype, layout,         passes, output_dtype\n"
      "point, 4, 16, 24, 12x12, 1,      0,   f16,   channels_last,  fwd_bias_relu+wgrad,\n"
      "plane, 4, 16, 16, 12x12, 3,      1,   f32,   channels_first, dgrad,\n"
      "bytes, 4, 32, 16, 12x12, 3,      1,   i8,    channels_last,  fwd, i8\n",
      "layers");
  const std::filesystem::path pack =
      std::filesystem::temp_directory_path() / ("kiln-layers-" + std::to_string(getpid()));
  KernelManager builder({.tune = false});
  tools::CompileBatch batch(builder);
  for (const tools::Workload& row : rows) batch.add(Plan(builder, row.problem), true);
  batch.wait({}, true);
  builder.export_pack(pack);

  KernelManager manager({.cache_dir = "off", .pack_path = {{pack}}, .jit = false, .tune = false});
  const OwnedStream stream;
  DeviceBuffer memory;
  const auto check = [&](const Problem& problem, std::size_t misalignment) {
    const Plan plan(manager, problem);
    const tools::HostData data = tools::HostData::generate({problem}, tools::Fill::kIntegers, 1);
    const tools::Placement placement{plan.workspace_size(), {{kX, misalignment}}};
    const tools::DeviceData device(data, placement, memory, stream);
    const tools::Verdict verdict = device.verify(plan, tools::Expectation(data));
    EXPECT_TRUE(verdict.ok()) << plan.name() << ": " << verdict.describe();
  };
  for (const tools::Workload& row : rows) {
    for (const Dims& size : {Dims{3, 9, 14}, {2, 7, 1}, {1, 1, 1}, {0, 5, 5}}) {
      for (const View& view : kViews) {
        for (const bool of_output : {false, true}) {
          const Problem problem = altered(row.problem, size, view, of_output);
          SCOPED_TRACE(std::string(view.name) + " in " + describe(problem));
          EXPECT_NO_THROW(check(problem, view.offset * size_of(problem.x.type)));
        }
      }
    }
  }
  EXPECT_EQ(manager.statistics().compiles, 0U);
  std::filesystem::remove_all(pack);
}

}  // namespace
}  // namespace kiln::conv
