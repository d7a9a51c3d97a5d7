#include <array>
#include <thread>

#include "bindings/c_fixture.h"
#include "kiln/log.h"
#include "support/explicit_graph.h"

namespace kiln {
namespace {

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
