// The fixture for the real driver, and the tests that only it can answer.

#include <malloc.h>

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
