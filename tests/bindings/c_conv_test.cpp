#include <array>

#include "bindings/c_fixture.h"

namespace kiln {
namespace {

TEST_F(CInterface, PlansAndExecutesAConvolution) {
  kiln_conv_problem problem = layer();
  EXPECT_THAT(problem.y.shape, testing::ElementsAre(1, 16, 3, 7, 0));
  kiln_tensor back{};
  ASSERT_OK(kiln_conv_transposed_shape(&problem.y, &problem.w, &kWindow, nullptr, &back));
  EXPECT_THAT(back.shape, testing::ElementsAreArray(problem.x.shape));

  const kiln_conv_epilogue epilogue{.size = sizeof epilogue, .bias = 1, .activation = KILN_SILU};
  problem.epilogue = &epilogue;
  const kiln_conv_options options{.size = sizeof options, .algorithm = "direct"};
  ASSERT_OK(kiln_conv_plan_create(manager, &problem, &options, &plan));
  const char* text = nullptr;
  ASSERT_OK(kiln_conv_plan_describe(plan, &text));
  EXPECT_THAT(text, testing::AllOf(HasSubstr("silu"), HasSubstr(kiln_conv_plan_name(plan))));

  ASSERT_OK(kiln_conv_plan_compile_async(plan, nullptr));
  EXPECT_FAILS(kiln_conv_plan_ready(plan, nullptr, nullptr), KILN_INVALID_ARGUMENT, "ready");
  for (int32_t ready = 0; ready == 0; std::this_thread::yield())
    ASSERT_OK(kiln_conv_plan_ready(plan, nullptr, &ready));
  EXPECT_EQ(fake::live_modules(), 0U);

  kiln_conv_operands operands{
      .size = sizeof operands, .x = allocate(), .w = allocate(), .y = allocate()};
  EXPECT_FAILS(kiln_conv_plan_execute(plan, &operands, nullptr), KILN_INVALID_ARGUMENT, "bias");
  const double alpha = 1234.5;
  const kiln_conv_scalars scalars{.size = sizeof scalars, .alpha = &alpha};
  operands.bias = allocate();
  operands.scalars = &scalars;
  ASSERT_OK(kiln_conv_plan_execute(plan, &operands, nullptr));
  EXPECT_THAT(fake::launches().back().params[0],
              testing::AllOf(HasSubstr(bytes_of(operands.bias)), HasSubstr(bytes_of(alpha))));
}

TEST_F(CInterface, ListsAndPassesTheOperandsOfEveryFusion) {
  const kiln_conv_window window{.size = sizeof window,
                                .pad_low = {1, 1},
                                .pad_high = {1, 1},
                                .padding = KILN_PAD_REFLECT,
                                .upsample = {0, 2}};
  const kiln_conv_prologue prologue{sizeof prologue, 1, 1, KILN_PER_IMAGE_AND_CHANNEL,
                                    KILN_LEAKY_RELU};
  const kiln_conv_channel_norm norm{sizeof norm, KILN_NORM_LAYER, 1, 1, KILN_ELU};
  const kiln_conv_statistics statistics{.size = sizeof statistics, .affine = 1, .norm_groups = 4};
  kiln_conv_problem problem = layer();
  problem.window = &window;
  problem.prologue = &prologue;
  problem.channel_norm = &norm;
  problem.statistics = &statistics;
  ASSERT_OK(kiln_conv_output_shape(&problem.x, &problem.w, &window, &problem.y));
  EXPECT_THAT(problem.y.shape, testing::ElementsAre(1, 16, 6, 14, 0));

  const kiln_conv_epilogue epilogue{.size = sizeof epilogue,
                                    .activation = KILN_TANH,
                                    .residual = problem.y,
                                    .residual_after_activation = 1};
  problem.epilogue = &epilogue;

  const double slope = 0.375, scale = 1234.5, epsilon = 0.4375;
  const kiln_conv_scalars scalars{.size = sizeof scalars,
                                  .prologue_coefficient = &slope,
                                  .norm_coefficient = &scale,
                                  .epsilon = &epsilon};
  kiln_conv_operands operands{.size = sizeof operands, .scalars = &scalars};
  std::vector<std::string> expected = {bytes_of(slope), bytes_of(scale), bytes_of(epsilon)};
  std::string listed;
  std::size_t count = 0;
  ASSERT_OK(kiln_conv_operand_count(&problem, &count));
  kiln_conv_operand_info info{.size = sizeof info};
  for (std::size_t i = 0; i < count; ++i) {
    ASSERT_OK(kiln_conv_operand(&problem, i, &info));
    listed += (info.role == KILN_ROLE_OUTPUT ? " >" : " ") + std::string(info.name) + ":" +
              std::to_string(info.bytes);
    const kiln_address address = allocate(info.bytes);
    std::memcpy(reinterpret_cast<char*>(&operands) + info.offset, &address, sizeof address);
    expected.push_back(bytes_of(address));
  }
  EXPECT_EQ(listed,
            " >y:2688 >normalized:2688 >mean:64 >variance:64 >next_a:64 >next_b:64 x:672 w:2304 "
            "residual:2688 "
            "a:32 b:32 channel_norm_weight:32 channel_norm_bias:32 norm_weight:32 norm_bias:32");
  EXPECT_EQ(info.tensor.type, KILN_F16);
  EXPECT_FAILS(kiln_conv_operand(&problem, count, &info), KILN_INVALID_ARGUMENT, "index");

  ASSERT_OK(kiln_conv_plan_create(manager, &problem, nullptr, &plan));
  const char* text = nullptr;
  ASSERT_OK(kiln_conv_plan_describe(plan, &text));
  EXPECT_THAT(text,
              testing::AllOf(HasSubstr("reflect upsample=1x2"), HasSubstr("z_last"),
                             HasSubstr("a b image leaky_relu"), HasSubstr("layer weight bias elu"),
                             HasSubstr("channel norm_groups=4 affine")));
  ASSERT_OK(kiln_conv_plan_workspace_size(plan, nullptr, &operands.workspace_bytes));
  operands.workspace = allocate(operands.workspace_bytes + 1);
  ASSERT_OK(kiln_conv_plan_execute(plan, &operands, nullptr));
  std::string sent;
  for (const auto& launch : fake::launches()) sent += launch.params[0];
  for (const std::string& bytes : expected) EXPECT_THAT(sent, HasSubstr(bytes));
  operands.next_b = 0;
  EXPECT_FAILS(kiln_conv_plan_execute(plan, &operands, nullptr), KILN_INVALID_ARGUMENT, "next_b");
}

TEST_F(CInterface, ListsAndPassesTheOperandsOfTraining) {
  const kiln_conv_derivative derivative{sizeof derivative, KILN_ELU, 0, 1,
                                        KILN_PER_CHANNEL,  4,        1, 1};
  const kiln_conv_norm_backward backward{sizeof backward, KILN_PER_IMAGE_AND_CHANNEL};
  kiln_conv_problem problem = layer();
  problem.pass = KILN_CONV_BACKWARD_DATA;
  problem.epilogue = nullptr;
  problem.derivative = &derivative;
  problem.norm_backward = &backward;
  const double scale = 1234.5;
  const kiln_conv_scalars scalars{.size = sizeof scalars, .derivative_coefficient = &scale};
  kiln_conv_operands operands{.size = sizeof operands, .scalars = &scalars};
  std::vector<std::string> expected = {bytes_of(scale)};
  std::string listed;
  kiln_conv_operand_info info{.size = sizeof info};
  for (std::size_t i = 0; kiln_conv_operand(&problem, i, &info) == KILN_OK; ++i) {
    listed += (info.role == KILN_ROLE_OUTPUT ? " >" : " ") + std::string(info.name);
    const kiln_address address = allocate(info.bytes);
    std::memcpy(reinterpret_cast<char*>(&operands) + info.offset, &address, sizeof address);
    expected.push_back(bytes_of(address));
  }
  EXPECT_EQ(listed,
            " >x >norm_weight_gradient >norm_bias_gradient >next_p >next_q >next_r >bias_gradient "
            ">raw_gradient w y raw raw_a raw_b mean variance norm_weight source_raw source_mean "
            "source_p source_q source_r");

  const std::size_t none = 0;
  const kiln_conv_options options{.size = sizeof options, .workspace_limit = &none};
  ASSERT_OK(kiln_conv_plan_create(manager, &problem, &options, &plan));
  const char* text = nullptr;
  ASSERT_OK(kiln_conv_plan_describe(plan, &text));
  EXPECT_THAT(text, testing::AllOf(HasSubstr("elu a b channel norm_groups=4 affine bias_gradient"),
                                   HasSubstr("norm_backward=(image)"),
                                   HasSubstr("derivative: a pass of its own")));
  ASSERT_OK(kiln_conv_plan_execute(plan, &operands, nullptr));
  std::string sent;
  for (const auto& launch : fake::launches()) sent += launch.params[0];
  for (const std::string& bytes : expected) EXPECT_THAT(sent, HasSubstr(bytes));
}

TEST_F(CInterface, ListsAndPassesTheScalesOf8BitInputs) {
  kiln_conv_quantization quantization{sizeof quantization, 1, KILN_FILTER_SCALE_CHANNEL, 1, 1, 1};
  kiln_conv_problem problem = layer();
  problem.x.type = KILN_E5M2;
  problem.w.type = KILN_E4M3;
  problem.y.type = KILN_I8;
  const kiln_conv_epilogue epilogue{.size = sizeof epilogue, .residual = problem.y};
  problem.epilogue = &epilogue;
  problem.quantization = &quantization;
  const double scale = 1234.5;
  const kiln_conv_scalars scalars{.size = sizeof scalars, .output_scale = &scale};
  kiln_conv_operands operands{.size = sizeof operands, .scalars = &scalars};
  std::vector<std::string> expected = {bytes_of(scale)};
  std::string listed;
  kiln_conv_operand_info info{.size = sizeof info};
  for (std::size_t i = 0; kiln_conv_operand(&problem, i, &info) == KILN_OK; ++i) {
    listed += (info.role == KILN_ROLE_OUTPUT ? " >" : " ") + std::string(info.name) + ":" +
              std::to_string(info.bytes);
    const kiln_address address = allocate(info.bytes);
    std::memcpy(reinterpret_cast<char*>(&operands) + info.offset, &address, sizeof address);
    expected.push_back(bytes_of(address));
  }
  EXPECT_EQ(listed,
            " >y:336 >amax:4 x:336 w:1152 residual:336 source_scale:4 filter_scale:64 "
            "residual_scale:4 output_scale:4");

  const kiln_conv_options options{.size = sizeof options, .algorithm = "direct"};
  ASSERT_OK(kiln_conv_plan_create(manager, &problem, &options, &plan));
  ASSERT_OK(kiln_conv_plan_execute(plan, &operands, nullptr));
  std::string sent;
  for (const auto& launch : fake::launches()) sent += launch.params[0];
  for (const std::string& bytes : expected) EXPECT_THAT(sent, HasSubstr(bytes));

  std::size_t count = 0;
  problem.w.type = KILN_I8;
  EXPECT_FAILS(kiln_conv_operand_count(&problem, &count), KILN_INVALID_ARGUMENT, "must be e4m3");
  quantization.filter_scale = 3;
  EXPECT_FAILS(kiln_conv_operand_count(&problem, &count), KILN_INVALID_ARGUMENT, "filter_scale");
}

// What lies past an older struct's end is not the library's to read.
TEST_F(CInterface, TakesAConvolutionsStructsFromBeforeTheyGrew) {
  kiln_conv_window window = kWindow;
  window.size = offsetof(kiln_conv_window, padding);
  window.padding = -1;
  const kiln_conv_statistics statistics{.size = sizeof statistics};
  kiln_conv_problem problem = layer();
  problem.size = offsetof(kiln_conv_problem, prologue);
  problem.window = &window;
  problem.statistics = &statistics;
  const kiln_conv_epilogue epilogue{.size =
                                        offsetof(kiln_conv_epilogue, residual_after_activation)};
  problem.epilogue = &epilogue;
  const kiln_conv_options options{.size = sizeof options, .algorithm = "direct"};
  ASSERT_OK(kiln_conv_plan_create(manager, &problem, &options, &plan));
  const kiln_conv_scalars scalars{.size = offsetof(kiln_conv_scalars, prologue_coefficient)};
  const kiln_conv_operands operands{.size = offsetof(kiln_conv_operands, a),
                                    .x = allocate(),
                                    .w = allocate(),
                                    .y = allocate(),
                                    .scalars = &scalars};
  ASSERT_OK(kiln_conv_plan_execute(plan, &operands, nullptr));
  EXPECT_EQ(fake::launches().size(), 1U);
}

TEST_F(CInterface, RanksAndFinds) {
  const kiln_conv_problem problem = layer();
  const kiln_conv_options options{.size = sizeof options, .algorithm = "direct"};
  kiln_conv_results *ranked = nullptr, *found = nullptr;
  ASSERT_OK(kiln_conv_rank(manager, &problem, nullptr, &ranked));
  ASSERT_OK(kiln_conv_find(manager, &problem, &options, nullptr, &found));
  EXPECT_GT(kiln_conv_results_count(ranked), kiln_conv_results_count(found));
  kiln_conv_result best{.size = sizeof best};
  ASSERT_OK(kiln_conv_results_get(found, 0, &best));
  EXPECT_STREQ(best.algorithm, "direct");
  EXPECT_EQ(best.outcome, KILN_CONV_RESULT_OK) << best.message;
  EXPECT_GT(best.measured_us, 0);
  kiln_conv_results_destroy(ranked);
  kiln_conv_results_destroy(found);
}

}  // namespace
}  // namespace kiln
