#include <gmock/gmock.h>

#include <array>
#include <thread>

#include "kiln.h"
#include "kiln/log.h"
#include "support/explicit_graph.h"
#include "support/fake_driver.h"

namespace kiln {
namespace {

using testing::HasSubstr;

#define ASSERT_OK(call) ASSERT_EQ(call, KILN_OK) << kiln_last_error()
#define EXPECT_FAILS(call, status, words) \
  EXPECT_EQ(call, status);                \
  EXPECT_THAT(kiln_last_error(), HasSubstr(words))

constexpr const char* kScale = R"(
__constant__ int table[4];
template <class T, int Tile>
__global__ void scale(const T* x, char* spare, T* y, T by, int n) { y[0] = x[0] * by + table[n % Tile]; })";

constexpr const char* kScaleKernels = R"json([{
  "name": "scale", "entry": "scale<${T}, ${tile}>",
  "templates": [{"name": "T", "default": "f32"}],
  "tunables": [{"name": "tile", "values": [32, 64], "default": 32}],
  "params": [{"name": "x", "type": "${T}*", "role": "input", "count": "n"},
             {"name": "spare", "type": "u8*", "role": "workspace", "count": "3 * n"},
             {"name": "y", "type": "${T}*", "role": "output", "count": "n"},
             {"name": "by", "type": "${T}"}, {"name": "n", "type": "i32"}],
  "grid": ["cdiv(n, tile)"], "block": ["tile"]}])json";

std::string bytes_of(const auto& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

class CInterface : public testing::Test {
 protected:
  void SetUp() override {
    fake::reset();
    const kiln_manager_options options{
        .size = sizeof options, .debug = KILN_OFF, .cache_dir = "off"};
    ASSERT_OK(kiln_manager_create(&options, &manager));
    const kiln_source source{.size = sizeof source, .text = kScale};
    ASSERT_OK(kiln_pack_from_source(&source, kScaleKernels, &pack));
  }

  // The manager goes first: the others may outlive it.
  void TearDown() override {
    kiln_manager_destroy(manager);
    kiln_pack_destroy(pack);
    kiln_kernel_destroy(kernel);
    kiln_conv_plan_destroy(plan);
    for (kiln_buffer* buffer : buffers) kiln_buffer_destroy(buffer);
    EXPECT_THAT(fake::violations(), testing::IsEmpty());
  }

  kiln_address allocate(std::size_t bytes = 4096) {
    EXPECT_EQ(kiln_buffer_create(bytes, nullptr, &buffers.emplace_back()), KILN_OK);
    const std::string zeros(bytes, '\0');
    const kiln_address address = kiln_buffer_address(buffers.back());
    EXPECT_EQ(kiln_copy_to_device(address, zeros.data(), bytes, nullptr), KILN_OK);
    return address;
  }

  static kiln_conv_problem layer() {
    kiln_conv_problem problem{.size = sizeof problem,
                              .x = {KILN_F16, 4, KILN_CHANNELS_LAST, {1, 8, 6, 7}},
                              .w = {KILN_F16, 4, KILN_CHANNELS_LAST, {16, 8, 3, 3}},
                              .y = {.layout = KILN_CHANNELS_LAST},
                              .window = &kWindow};
    EXPECT_EQ(kiln_conv_output_shape(&problem.x, &problem.w, &kWindow, &problem.y), KILN_OK);
    return problem;
  }

  static constexpr kiln_conv_window kWindow{
      .size = sizeof(kiln_conv_window), .stride = {2}, .pad_low = {1}, .pad_high = {0, 2}};
  kiln_manager* manager = nullptr;
  kiln_pack* pack = nullptr;
  kiln_kernel* kernel = nullptr;
  kiln_conv_plan* plan = nullptr;
  std::vector<kiln_buffer*> buffers;
};

TEST_F(CInterface, AddsAndUpdatesGraphNodes) {
  struct Call {
    kiln_kernel* kernel;
    kiln_value n;
  };
  const auto launch = [](kiln_stream stream, void* user) {
    const auto& [scale, n] = *static_cast<const Call*>(user);
    const std::array arguments = {kiln_pointer(16), kiln_pointer(32), kiln_pointer(48),
                                  kiln_float(2), n};
    return kiln_kernel_launch(scale, nullptr, arguments.data(), arguments.size(), stream);
  };
  std::vector<int> ran;
  fake::define("scale", {[&](const fake::Launched& launched) {
                 ran.push_back(launched.param<int>(4));
                 return CUDA_SUCCESS;
               }});
  ASSERT_OK(kiln_manager_get(manager, pack, "scale", nullptr, &kernel));
  Call call{kernel, kiln_int(1)};
  const kiln_graph_work work{.size = sizeof work, .launch = launch, .user = &call};
  const test::ExplicitGraph graph;
  kiln_graph_node node = nullptr;
  ASSERT_OK(kiln_graph_add_node(graph, nullptr, 0, &work, &node));
  call.n = kiln_int(2);
  ASSERT_OK(kiln_graph_add_node(graph, &node, 1, &work, &node));
  const test::GraphInstance instance(graph, nullptr);
  instance.launch();
  call.n = kiln_int(3);
  ASSERT_OK(kiln_graph_exec_update_node(instance, node, &work));
  instance.launch();
  call.n = kiln_int(4);
  ASSERT_OK(kiln_graph_update_node(node, &work));

  call.n = kiln_float(0.5);
  EXPECT_FAILS(kiln_graph_update_node(node, &work), KILN_INVALID_ARGUMENT, "'n'");
  EXPECT_FAILS(kiln_graph_add_node(graph, nullptr, 0, nullptr, &node), KILN_INVALID_ARGUMENT,
               "work is null");
  EXPECT_EQ(node, nullptr);
  test::GraphInstance(graph, nullptr).launch();
  ASSERT_OK(kiln_synchronize(nullptr));
  EXPECT_EQ(ran, (std::vector{1, 2, 1, 3, 1, 4}));
}

TEST_F(CInterface, LaunchesWithEachSourceOfGeometry) {
  const kiln_get_options wide{.size = sizeof wide, .values = "T=f64,tile=64"};
  ASSERT_OK(kiln_manager_get(manager, pack, "scale", &wide, &kernel));
  const std::array arguments = {kiln_pointer(16), kiln_pointer(32), kiln_pointer(48),
                                kiln_float(0.1), kiln_int(200)};
  ASSERT_OK(kiln_kernel_launch(kernel, nullptr, arguments.data(), arguments.size(), nullptr));
  EXPECT_EQ(fake::launches().back().geometry, (Geometry{{4}, {64}}));
  EXPECT_EQ(fake::launches().back().param<double>(3), 0.1);
  EXPECT_EQ(fake::launches().back().param<int>(4), 200);

  kiln_geometry geometry{.size = sizeof geometry, .grid_rank = 2, .grid = {3, 5}};
  const auto launch = [&] {
    return kiln_kernel_launch(kernel, &geometry, arguments.data(), arguments.size(), nullptr);
  };
  ASSERT_OK(launch());
  EXPECT_EQ(fake::launches().back().geometry, (Geometry{{3, 5}, {64}}));
  geometry.shared = 128;
  EXPECT_FAILS(launch(), KILN_INVALID_ARGUMENT, "no block");
  geometry.block[0] = 8;
  ASSERT_OK(launch());
  EXPECT_EQ(fake::launches().back().geometry, (Geometry{{3, 5}, {8}, 128}));
  geometry.grid_rank = 0;
  EXPECT_FAILS(launch(), KILN_INVALID_ARGUMENT, "grid_rank");
  geometry.grid_rank = 2;
  geometry.grid[1] = 0;
  ASSERT_OK(launch());
  EXPECT_EQ(fake::launches().size(), 3);
}

TEST_F(CInterface, WithNoSignatureNumbersTakeTheSymbolsTypes) {
  const kiln_source source{.size = sizeof source, .text = "__global__ void k(double, float) {}"};
  kiln_pack_destroy(pack);
  ASSERT_OK(kiln_pack_from_source(&source, R"([{"name": "k", "grid": 1, "block": 1}])", &pack));
  ASSERT_OK(kiln_manager_get(manager, pack, "k", nullptr, &kernel));
  const std::array arguments = {kiln_int(2), kiln_float(0.5)};
  ASSERT_OK(kiln_kernel_launch(kernel, nullptr, arguments.data(), arguments.size(), nullptr));
  EXPECT_EQ(fake::launches().back().param<double>(0), 2);
  EXPECT_EQ(fake::launches().back().param<float>(1), 0.5F);
}

TEST_F(CInterface, LaunchesByLists) {
  ASSERT_OK(kiln_manager_get(manager, pack, "scale", nullptr, &kernel));
  const float by = 2.5;
  const std::array scalars = {kiln_bytes(&by, sizeof by), kiln_uint(10)};
  std::size_t bytes = 0, count = 0;
  for (int round = 0; round < 2; ++round) {
    ASSERT_OK(
        kiln_kernel_workspace_sizes(kernel, nullptr, scalars.data(), 2, nullptr, &bytes, &count));
    EXPECT_EQ(std::pair(count, bytes), std::pair(1UL, round * 30UL));
  }
  const kiln_address x = 16, spare = 32, y = 48;
  const kiln_lists lists{sizeof lists, &x, 1, &spare, 1, &y, 1, scalars.data(), 2};
  ASSERT_OK(kiln_kernel_launch_lists(kernel, nullptr, &lists, nullptr));
  const fake::Launched launched = fake::launches().back();
  for (std::size_t i = 0; i < 3; ++i) EXPECT_EQ(launched.param<kiln_address>(i), 16 * (i + 1));
  EXPECT_EQ(launched.param<float>(3), by);
}

TEST_F(CInterface, VariablesAreWrittenAndReadWithTheirSizeChecked) {
  ASSERT_OK(kiln_manager_get(manager, pack, "scale", nullptr, &kernel));
  const std::array table = {1, 2, 3, 4};
  ASSERT_OK(kiln_kernel_write_variable(kernel, "table", table.data(), sizeof table, nullptr));
  EXPECT_FAILS(kiln_kernel_write_variable(kernel, "table", table.data(), 4, nullptr),
               KILN_INVALID_ARGUMENT, "16");
  std::array<int, 4> back{};
  std::size_t bytes = 0;
  ASSERT_OK(kiln_kernel_find_variable(kernel, "table", nullptr, nullptr, &bytes));
  ASSERT_OK(kiln_kernel_read_variable(kernel, "table", back.data(), bytes, nullptr));
  EXPECT_EQ(back, table);
}

TEST_F(CInterface, TunesAndChooses) {
  std::array arguments = {kiln_pointer(allocate()), kiln_pointer(0), kiln_pointer(allocate()),
                          kiln_float(2), kiln_int(100)};
  std::size_t total = 0;
  const kiln_tune_options options{
      .size = sizeof options,
      .progress = [](size_t, size_t all, void* user) { *static_cast<size_t*>(user) = all; },
      .user = &total};
  kiln_trials* trials = nullptr;
  ASSERT_OK(
      kiln_tune(manager, pack, "scale", arguments.data(), arguments.size(), &options, &trials));
  kiln_trial best{.size = sizeof best};
  EXPECT_FAILS(kiln_trials_get(trials, 2, &best), KILN_INVALID_ARGUMENT, "past the end");
  ASSERT_OK(kiln_trials_get(trials, 0, &best));
  EXPECT_EQ(std::tuple(kiln_trials_count(trials), total, best.outcome),
            std::tuple(2U, 2U, KILN_TRIAL_OK));

  arguments[4] = kiln_int(120);
  kiln_choice choice{.size = sizeof choice};
  ASSERT_OK(kiln_choose(manager, pack, "scale", &arguments[3], 2, nullptr, &kernel, &choice));
  EXPECT_EQ(choice.match, KILN_MATCH_NEAREST);
  EXPECT_STREQ(choice.tunables, best.tunables);
  kiln_trials_destroy(trials);
}

TEST_F(CInterface, EncodesTensorMaps) {
  kiln_tensor_map_recipe recipe{.size = sizeof recipe,
                                .type = KILN_F16,
                                .rank = 2,
                                .sizes = {192, 40},
                                .strides = {0, 384},
                                .box = {64, 8},
                                .swizzle = 128};
  const kiln_address address = allocate();
  kiln_tensor_map map{};
  ASSERT_OK(kiln_tensor_map_encode(&recipe, address, &map));
  EXPECT_EQ(map.opaque[0], address);
  recipe.strides[1] = 390;
  EXPECT_FAILS(kiln_tensor_map_encode(&recipe, address, &map), KILN_INVALID_ARGUMENT, "390");
}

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

TEST_F(CInterface, EachThreadHasItsOwnMessage) {
  kiln_pack* missing = pack;
  EXPECT_FAILS(kiln_pack_open("nowhere", &missing), KILN_NOT_FOUND, "nowhere");
  EXPECT_EQ(missing, nullptr);
  std::thread([] {
    EXPECT_STREQ(kiln_last_error(), "");
    EXPECT_FAILS(kiln_set_log_level(99), KILN_INVALID_ARGUMENT, "99");
  }).join();
  EXPECT_THAT(kiln_last_error(), HasSubstr("nowhere"));

  kiln_buffer* huge = nullptr;
  EXPECT_EQ(kiln_buffer_create(1UL << 40, nullptr, &huge), KILN_OUT_OF_MEMORY);
  EXPECT_EQ(kiln_last_driver_result(), CUDA_ERROR_OUT_OF_MEMORY);
}

TEST_F(CInterface, NullsAndNonsenseAreRefused) {
  constexpr kiln_status kRefused = KILN_INVALID_ARGUMENT;
  EXPECT_FAILS(kiln_manager_create(nullptr, nullptr), kRefused, "null");
  EXPECT_FAILS(kiln_manager_get(nullptr, pack, "scale", nullptr, &kernel), kRefused, "manager");
  EXPECT_FAILS(kiln_manager_get(manager, pack, nullptr, nullptr, &kernel), kRefused, "name");
  EXPECT_FAILS(kiln_kernel_launch(nullptr, nullptr, nullptr, 0, nullptr), kRefused, "kernel");
  EXPECT_FAILS(kiln_kernel_launch(nullptr, nullptr, nullptr, 1, nullptr), kRefused, "values");
  EXPECT_FAILS(kiln_conv_plan_create(manager, nullptr, nullptr, &plan), kRefused, "problem");
  kiln_conv_problem problem = layer();
  problem.x.rank = 6;
  EXPECT_FAILS(kiln_conv_plan_create(manager, &problem, nullptr, &plan), kRefused, "rank is 6");
  kiln_pack* other = nullptr;
  EXPECT_FAILS(kiln_pack_from_image("", 1, "[{", &other), kRefused, "not JSON");
  EXPECT_FAILS(kiln_pack_from_image("", 1, "[1]", &other), kRefused, "object");
}

TEST_F(CInterface, StructsOfOtherSizes) {
  struct {
    kiln_get_options known;
    std::int64_t added;
  } newer{{.size = sizeof newer, .defer = 1}, 1};
  const auto get = [&] { return kiln_manager_get(manager, pack, "scale", &newer.known, &kernel); };
  EXPECT_FAILS(get(), KILN_UNSUPPORTED, "a field that Kiln");
  newer = {};
  EXPECT_FAILS(get(), KILN_INVALID_ARGUMENT, "sizeof");
  newer.known = {.size = sizeof newer, .defer = 1};
  ASSERT_OK(get());

  struct {
    kiln_statistics known;
    std::int64_t added;
  } statistics{{.size = sizeof statistics}, 7};
  ASSERT_OK(kiln_manager_statistics(manager, &statistics.known));
  EXPECT_EQ(std::tuple(statistics.known.kernels, statistics.known.compiles, statistics.added),
            std::tuple(1U, 0U, 7));
}

TEST(CLog, GoesToTheCallback) {
  std::string heard;
  const auto listen = [](kiln_log_level level, const char* message, void* user) {
    *static_cast<std::string*>(user) += std::to_string(level) + message;
  };
  ASSERT_OK(kiln_set_log_callback(listen, &heard));
  ASSERT_OK(kiln_set_log_level(KILN_LOG_ERROR));
  log(LogLevel::kWarn, "quiet");
  log(LogLevel::kError, "loud");
  ASSERT_OK(kiln_set_log_callback(nullptr, nullptr));
  EXPECT_EQ(heard, "4loud");
}

TEST_F(CInterface, TellsWhatAKernelIs) {
  ASSERT_OK(kiln_manager_get(manager, pack, "scale", nullptr, &kernel));
  std::int64_t count = 0;
  ASSERT_OK(kiln_kernel_param_count(kernel, &count));
  EXPECT_EQ(count, 5);
  kiln_param param{.size = sizeof param};
  ASSERT_OK(kiln_kernel_param(kernel, 1, &param));
  EXPECT_STREQ(param.name, "spare");
  EXPECT_STREQ(param.count, "3 * n");
  EXPECT_EQ(std::tie(param.kind, param.type, param.role),
            std::tuple(KILN_PARAM_POINTER, KILN_U8, KILN_ROLE_WORKSPACE));
  EXPECT_FAILS(kiln_kernel_param(kernel, 5, &param), KILN_INVALID_ARGUMENT, "index");

  const std::array scalars = {kiln_float(2), kiln_int(100)};
  kiln_geometry geometry{.size = sizeof geometry};
  ASSERT_OK(kiln_kernel_geometry(kernel, nullptr, scalars.data(), 2, nullptr, &geometry));
  EXPECT_THAT(geometry.grid, testing::ElementsAre(4, 1, 1));
  EXPECT_THAT(geometry.block, testing::ElementsAre(32, 1, 1));

  kiln_resources resources{.size = sizeof resources};
  ASSERT_OK(kiln_kernel_resources(kernel, nullptr, &resources));
  EXPECT_EQ(resources.registers, fake::KernelModel().registers);
  kiln_occupancy occupancy{.size = sizeof occupancy};
  ASSERT_OK(kiln_kernel_occupancy(kernel, &geometry, nullptr, &occupancy));
  EXPECT_DOUBLE_EQ(occupancy.fraction, occupancy.blocks_per_sm * 32 / 2048.0);
  EXPECT_GT(occupancy.blocks_per_sm, 0);
  EXPECT_FAILS(kiln_kernel_occupancy(kernel, nullptr, nullptr, &occupancy), KILN_INVALID_ARGUMENT,
               "block");
  CUfunction function = nullptr;
  ASSERT_OK(kiln_kernel_function(kernel, nullptr, &function));
  EXPECT_NE(function, nullptr);

  kiln_text* text = nullptr;
  ASSERT_OK(kiln_kernel_ptx(kernel, nullptr, &text));
  EXPECT_THAT(kiln_text_data(text), HasSubstr(".entry"));
  kiln_text_destroy(text);
  ASSERT_OK(kiln_manager_statistics_json(manager, &text));
  EXPECT_THAT(kiln_text_data(text), HasSubstr(R"("name": "scale")"));
  kiln_text_destroy(text);
}

TEST_F(CInterface, CompilesInTheBackground) {
  kiln_compile* compile = nullptr;
  ASSERT_OK(kiln_manager_compile_async(manager, pack, "scale", "sm_80", &compile));
  ASSERT_OK(kiln_compile_wait(compile));
  std::int32_t ready = 0;
  ASSERT_OK(kiln_compile_ready(compile, &ready));
  EXPECT_EQ(ready, 1);
  kiln_compile_destroy(compile);
  ASSERT_OK(kiln_manager_compile_async(manager, pack, "absent", "sm_80", &compile));
  EXPECT_FAILS(kiln_compile_wait(compile), KILN_NOT_FOUND, "absent");
  kiln_compile_destroy(compile);
}

TEST_F(CInterface, TakesStructsFromBeforeTheyGrew) {
  const kiln_manager_options options{.size = offsetof(kiln_manager_options, cache_path),
                                     .cache_dir = "off",
                                     .cache_path_count = 1};
  kiln_manager* older = nullptr;
  ASSERT_OK(kiln_manager_create(&options, &older));
  kiln_manager_destroy(older);

  kiln_source source{.size = offsetof(kiln_source, link), .text = kScale, .link_count = 1};
  kiln_pack* other = nullptr;
  ASSERT_OK(kiln_pack_from_source(&source, kScaleKernels, &other));
  kiln_pack_destroy(other);
  source.size = sizeof source;
  EXPECT_FAILS(kiln_pack_from_source(&source, kScaleKernels, &other), KILN_INVALID_ARGUMENT,
               "null");
}

}  // namespace
}  // namespace kiln
