// The fixture for the real driver, and the tests that only it can answer.

#include <malloc.h>

#include <array>
#include <chrono>
#include <cstdio>

#include "runtime/harness.h"
#include "support/gpu.h"

namespace kiln::test {

void DriverTest::SetUp() { KILN_REQUIRE_GPU(); }
void DriverTest::TearDown() {}

namespace {

using Device = DriverTest;

TEST_F(Device, AKnownCardIsAsDescribed) {
  const DeviceInfo real = DeviceInfo::query(0);
  for (const std::string& name : DeviceInfo::known_names()) {
    const DeviceInfo known = DeviceInfo::named(name);
    if (known.name != real.name) continue;
    EXPECT_EQ(known, real) << real.sm_count << " SMs, L2 of " << real.l2_bytes;
    return;
  }
  GTEST_SKIP() << real.name << " is not a known card";
}

TEST_F(Device, APreloadedFirstLaunchReturnsWhileAnotherStreamIsBusy) {
  KernelManager manager(options());
  const OwnedStream busy;
  const OwnedStream stream;
  const driver::ContextScope scope(stream, 0);
  const DeviceArray<int> out({0}, stream);
  const auto store = manager.get(distinct_pack(1), "store");
  store->preload(stream);
  manager.get(test_pack(), "spin")->launch(busy, 400);

  const auto start = std::chrono::steady_clock::now();
  store->launch(stream, out.get(), 1);
  EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::milliseconds(50));
  EXPECT_EQ(KILN_DRIVER_FUNCTION(cuStreamQuery, 2000)(busy), CUDA_ERROR_NOT_READY);
  EXPECT_EQ(out.read()[0], 1);
}

TEST_F(Device, PtxHasVariablesToo) {
  const std::string ptx = R"(.version 8.0
    .target sm_75
    .address_size 64
    .visible .const .align 4 .u32 _ZN1a6answerE = 5;
    .visible .entry k(.param .u64 out) {
      .reg .u64 p;
      .reg .u32 v;
      ld.param.u64 p, [out];
      ld.const.u32 v, [_ZN1a6answerE];
      st.u32 [p], v;
      ret;
    })";
  const auto pack = KernelPack::from_image(std::as_bytes(std::span(ptx)), {{"k"}});
  const auto kernel = KernelManager(options()).get(pack, "k");
  int value = 0;
  kernel->read_variable("a::answer", &value, sizeof(value), nullptr);
  EXPECT_EQ(value, 5);
  value = 6;
  kernel->write_variable("a::answer", &value, sizeof(value), nullptr);
  const DeviceArray<int> out({0}, nullptr);
  kernel->launch(Geometry{}, nullptr, out.get());
  EXPECT_EQ(out.read()[0], 6);
}

TEST_F(Device, ATensorMapGoesByValueOrThroughABinding) {
  KILN_REQUIRE_HOPPER();
  const Source source{R"(
    struct alignas(64) Map { unsigned long long words[16]; };
    // Copies the 4 x 8 tile at row 2, column 4. It gives up rather than hang.
    extern "C" __global__ void tile(const __grid_constant__ Map map, float* out) {
      __shared__ alignas(128) float staged[32];
      __shared__ unsigned long long barrier;
      const unsigned to = __cvta_generic_to_shared(staged), bar = __cvta_generic_to_shared(&barrier);
      asm volatile("mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;" :: "r"(bar) : "memory");
      asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 128;" :: "r"(bar) : "memory");
      asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                   " [%0], [%1, {%3, %4}], [%2];"
                   :: "r"(to), "l"(&map), "r"(bar), "r"(4), "r"(2) : "memory");
      unsigned done = 0;
      for (int i = 0; i < 1000000 && !done; ++i) {
        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0;"
                     " selp.u32 %0, 1, 0, p; }" : "=r"(done) : "r"(bar) : "memory");
      }
      for (int i = 0; i < 32; ++i) out[i] = staged[i];
    })"};
  const auto pack = KernelPack::from_source(source, {{"tile"}});
  const TensorMapRecipe recipe{
      .type = DataType::kF32, .rank = 2, .sizes = {16, 8}, .strides = {0, 64}, .box = {8, 4}};
  std::vector<float> expected(32);
  for (int i = 0; i < 32; ++i) expected[i] = (16 * (2 + (i >> 3))) + 4 + (i % 8);
  for (const DebugMode mode : {DebugMode::kOff, DebugMode::kFull}) {
    const auto kernel = KernelManager(options(mode)).get(pack, "tile");
    const DeviceArray<float> x(ramp(128, 0), nullptr);
    const DeviceArray<float> by_value(ramp(32, 0, 0), nullptr);
    kernel->launch(Geometry{}, nullptr, encode_tensor_map(recipe, x.get()), by_value.get());
    EXPECT_EQ(by_value.read(), expected);

    const DeviceArray<float> bound(ramp(32, 0, 0), nullptr);
    const std::array arguments = {Argument{nullptr, 128}, Argument{nullptr, 8}};
    const std::array buffers = {BufferView{"x", Role::kInput, DataType::kF32, {8, 16}},
                                BufferView{"out", Role::kOutput, DataType::kF32, {32}}};
    const std::array<DevicePtr, 2> addresses = {x.get(), bound.get()};
    const std::array bindings = {Binding{0, 0, 0, 0, &recipe}, Binding{1, 1}};
    kernel->launch({{}, arguments, buffers, addresses, bindings}, nullptr);
    EXPECT_EQ(bound.read(), expected);
  }
}

TEST_F(Device, MemoryLevelsOffOverTenThousandLoads) {
  ManagerOptions chosen = options();
  chosen.max_modules = 64;
  KernelManager manager(chosen);
  const driver::ContextScope scope(nullptr, 0);
  const DeviceArray<int> out({0}, nullptr);
  const auto used_after = [&](std::uint32_t first, std::uint32_t last) {
    for (std::uint32_t i = first; i < last; ++i) {
      const auto store = manager.get(distinct_pack(i), "store");
      store->preload();
      store->launch(nullptr, out.get(), i);
    }
    std::size_t free = 0;
    std::size_t total = 0;
    driver::check(KILN_DRIVER_FUNCTION(cuMemGetInfo, 3020)(&free, &total), "measure memory");
    const struct mallinfo2 heap = mallinfo2();
    return std::pair<std::int64_t, std::int64_t>(heap.uordblks + heap.hblkhd, total - free);
  };
  const auto [host_half, device_half] = used_after(0, 5000);
  const auto [host_end, device_end] = used_after(5000, 10000);
  std::printf("second 5,000 loads: host %+ld KiB, device %+ld KiB\n", (host_end - host_half) / 1024,
              (device_end - device_half) / 1024);
  EXPECT_EQ(manager.statistics().loads, 10000U);
  EXPECT_EQ(manager.statistics().modules, 64U);
  EXPECT_EQ(out.read()[0], 9999);
  EXPECT_LT(host_end - host_half, 2 << 20);
  EXPECT_LE(device_end - device_half, 2 << 20);
}

}  // namespace
}  // namespace kiln::test
