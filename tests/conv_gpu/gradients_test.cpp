#include <fmt/format.h>
#include <gtest/gtest.h>

#include "conv_gpu/random_case.h"
#include "formats/table.h"

// A derivative's sums, where kernels take many tiles and the raw tensor's mean is far from zero.
namespace kiln::testing {
namespace {

using conv::Activation;
using conv::Per;

void add_to_each(tools::HostTensor& tensor, double shift) {
  const Dims& shape = tensor.layout().shape;
  for (std::int64_t i = 0; i < shape.product(); ++i) {
    const Dims index = conv::unravel(i, shape);
    tensor.set(index, tensor.at(index) + shift);
  }
}

void move_raw_far(tools::HostData& data) {
  constexpr double kMean = 1000;
  add_to_each(data.inputs.at(conv::kRaw), kMean);
  add_to_each(data.inputs.at(conv::kMean), kMean);
  if (!data.inputs.contains(conv::kRawA)) return;
  data.inputs.at(conv::kRawA).fill(tools::Fill::kOnes, 0);
  add_to_each(data.inputs.at(conv::kRawB), -kMean);
}

// A row's suite is its algorithm, and its name what the candidate's must contain. `{0}` is a size
// that gives each CTA several tiles. With a residual, the derivative is from the result.
void run_rows(conv::Derivative derivative, std::string_view rows) {
  const std::optional<DeviceInfo> device = suite_device();
  if (!device || device->arch.major != 9) GTEST_SKIP() << "no Hopper GPU";
  std::vector<tools::Workload> table =
      tools::parse_table("suite,name,n,c,k,input,filter,stride,pad,dtype,passes\n" +
                             fmt::format(fmt::runtime(rows), 5 * device->sm_count + 3),
                         "gradients");
  std::vector<Case> cases;
  for (tools::Workload& row : table) {
    derivative.from_result = row.problem.epilogue.residual.has_value();
    row.problem.derivative = derivative;
    if (derivative.per == Per::kChannel)
      row.problem.derivative->norm_groups = row.problem.x.shape[1];
    cases.push_back({.name = fmt::format("row{}", cases.size()),
                     .call = {validated(row.problem)},
                     .fill = tools::Fill::kGaussian,
                     .seed = cases.size(),
                     .edit = move_raw_far,
                     .algorithm = row.suite,
                     .trait = row.name});
  }
  run_suite(cases);
}

TEST(ConvGradients, BatchNorm) {
  run_rows({.activation = Activation::kRelu, .a_and_b = true, .affine = true},
           "im2col,          pingpong,      2, 136, 16,  {0}x31, 1, 1, 0, bf16, dgrad_residual\n"
           "im2col,          share_columns, 2, 128, 16,  {0}x45, 1, 1, 0, f16,  dgrad\n"
           "halo,            share_rows,    3, 128, 16,  {0}x19, 3, 1, 1, f16,  dgrad_residual\n"
           "halo,            split,         1, 40,  256, 5x7,    3, 1, 1, f16,  dgrad\n"
           "derivative_pass, im2col,        3, 24,  16,  {0}x19, 1, 1, 0, f16,  dgrad\n");
}

TEST(ConvGradients, GroupNorm) {
  run_rows({.activation = Activation::kSilu,
            .a_and_b = true,
            .per = Per::kImageAndChannel,
            .norm_groups = 2,
            .bias_gradient = true},
           "halo,            pingpong, 2,  72,   16, {0}x61, 3, 1, 1, f16, dgrad\n"
           "im2col,          pingpong, 3,  24,   16, {0}x37, 3, 2, 1, f16, dgrad\n"
           "derivative_pass, im2col,   70, 40,   16, 3x2,    1, 1, 0, f16, dgrad\n"
           "derivative_pass, im2col,   3,  1200, 16, 3x2,    1, 1, 0, f16, dgrad\n");
}

}  // namespace
}  // namespace kiln::testing
