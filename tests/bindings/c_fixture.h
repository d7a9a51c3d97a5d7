#pragma once

#include <gmock/gmock.h>

#include "kiln.h"
#include "support/fake_driver.h"

namespace kiln {

using testing::HasSubstr;

#define ASSERT_OK(call) ASSERT_EQ(call, KILN_OK) << kiln_last_error()
#define EXPECT_FAILS(call, status, words) \
  EXPECT_EQ(call, status);                \
  EXPECT_THAT(kiln_last_error(), HasSubstr(words))

inline constexpr const char* kScale = R"(
__constant__ int table[4];
template <class T, int Tile>
__global__ void scale(const T* x, char* spare, T* y, T by, int n) { y[0] = x[0] * by + table[n % Tile]; })";

inline constexpr const char* kScaleKernels = R"json([{
  "name": "scale", "entry": "scale<${T}, ${tile}>",
  "templates": [{"name": "T", "default": "f32"}],
  "tunables": [{"name": "tile", "values": [32, 64], "default": 32}],
  "params": [{"name": "x", "type": "${T}*", "role": "input", "count": "n"},
             {"name": "spare", "type": "u8*", "role": "workspace", "count": "3 * n"},
             {"name": "y", "type": "${T}*", "role": "output", "count": "n"},
             {"name": "by", "type": "${T}"}, {"name": "n", "type": "i32"}],
  "grid": ["cdiv(n, tile)"], "block": ["tile"]}])json";

inline std::string bytes_of(const auto& value) {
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

}  // namespace kiln
