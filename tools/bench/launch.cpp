// Host time of a launch through Kiln, beside the bare driver call with the same kernel and
// arguments. The ways take turns, a short batch each, so that drift in the machine hits all alike.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <functional>
#include <random>
#include <vector>

#include "driver/context.h"
#include "kiln/error.h"
#include "kiln/manager.h"
#include "kiln/memory.h"

namespace kiln {
namespace {

constexpr int kRounds = 601;
constexpr int kBatch = 100;  // well short of the queue's depth, so no launch waits for the device
constexpr long long kElements = 1024;

struct Way {
  std::string name;
  std::size_t baseline;  // the index of the way that it is compared with
  std::function<void()> batch;
  std::vector<double> nanoseconds;
};

template <class Call>
std::function<void()> batch_of(Call call) {
  return [call] {
    for (int i = 0; i < kBatch; ++i) call();
  };
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

KernelPack make_pack() {
  const Source source{R"(
    struct alignas(64) Map { unsigned long long words[16]; };
    struct Params { Map maps[3]; float* out; };
    __global__ void with_maps(const __grid_constant__ Params params) { *params.out = 0; }
    __global__ void saxpy(const float* x, float* y, float a, long long n) {
      const long long i = blockIdx.x * 256LL + threadIdx.x;
      if (i < n) y[i] += a * x[i];
    })"};
  const std::vector<Param> params = {
      {"x", Param::Kind::kPointer, DataType::kF32, Role::kInput, "n"},
      {"y", Param::Kind::kPointer, DataType::kF32, Role::kInout, "n"},
      {"a", Param::Kind::kScalar, DataType::kF32},
      {"n", Param::Kind::kScalar, DataType::kI64}};
  return KernelPack::from_source(
      source, {{.name = "saxpy", .params = params, .grid = {"cdiv(n, 256)"}, .block = {"256"}},
               {.name = "with_maps"}});
}

void measure(std::vector<Way>& ways, Stream stream) {
  std::vector<Way*> order;
  for (Way& way : ways) {
    way.batch();
    order.push_back(&way);
  }
  std::mt19937 random(1);
  for (int round = 0; round < kRounds; ++round) {
    std::ranges::shuffle(order, random);
    for (Way* way : order) {
      synchronize(stream);
      const auto start = std::chrono::steady_clock::now();
      way->batch();
      const std::chrono::duration<double, std::nano> time =
          std::chrono::steady_clock::now() - start;
      way->nanoseconds.push_back(time.count() / kBatch);
    }
  }
}

void run() {
  const OwnedStream owned;
  Stream stream = owned;
  const driver::ContextScope scope(stream, 0);
  const driver::Api& cuda = driver::api();
  const KernelPack pack = make_pack();
  KernelManager manager({.debug = DebugMode::kOff, .nvtx = false});
  KernelManager debugger({.debug = DebugMode::kOn, .dump_dir = "", .nvtx = false});
  const auto saxpy = manager.get(pack, "saxpy");
  const auto checked = debugger.get(pack, "saxpy");
  const auto with_maps = manager.get(pack, "with_maps");

  const DeviceBuffer memory(2 * kElements * sizeof(float), stream);
  fill_bytes(memory.get(), 0, memory.size(), stream);
  DevicePtr x = memory.get();
  DevicePtr y = x + (kElements * sizeof(float));
  float a = 2;
  long long n = kElements;
  const auto bare = [&, function = saxpy->function(stream)] {
    std::array<void*, 4> params = {&x, &y, &a, &n};
    driver::check(
        cuda.launch(function, (n + 255) / 256, 1, 1, 256, 1, 1, 0, stream, params.data(), nullptr),
        "launch");
  };
  std::vector<Way> ways = {
      {"cuLaunchKernel", 0, batch_of(bare)},
      {"cuLaunchKernelEx", 0, batch_of([&, function = saxpy->function(stream)] {
         std::array<void*, 4> params = {&x, &y, &a, &n};
         const CUlaunchConfig config = {
             static_cast<unsigned>((n + 255) / 256), 1, 1, 256, 1, 1, 0, stream};
         driver::check(cuda.launch_ex(&config, function, params.data(), nullptr), "launch");
       })},
      {"held kernel", 0, batch_of([&] { saxpy->launch(stream, x, y, a, n); })},
      {"held kernel, lists", 0, batch_of([&] { saxpy->launch({{x}, {}, {y}, {a, n}}, stream); })},
      {"look-up by name", 0,
       batch_of([&] { manager.get(pack, "saxpy")->launch(stream, x, y, a, n); })},
      {"cuLaunchKernel between two waits", 5, batch_of([&] {
         cuda.stream_synchronize(stream);
         bare();
         cuda.stream_synchronize(stream);
       })},
      {"KILN_DEBUG=1", 5, batch_of([&] { checked->launch(stream, x, y, a, n); })}};

  std::array<std::byte, 448> block{};
  const std::array arguments = {Argument{block.data(), block.size()}};
  const std::array buffers = {BufferView{"x"}};
  const TensorMapRecipe map{.rank = 2, .sizes = {64, 16}, .strides = {0, 128}, .box = {64, 8}};
  const std::array bindings = {Binding{0, 0, 0, 0, &map}, Binding{0, 0, 128, 0, &map},
                               Binding{0, 0, 256, 0, &map}, Binding{0, 0, 384}};
  if (manager.device().arch.major >= 9) {
    std::memcpy(&block[384], &x, sizeof(x));
    ways.push_back({"cuLaunchKernel, 448-byte struct", 7,
                    batch_of([&, function = with_maps->function(stream)] {
                      void* params = block.data();
                      driver::check(
                          cuda.launch(function, 1, 1, 1, 1, 1, 1, 0, stream, &params, nullptr),
                          "launch");
                    })});
    ways.push_back({"declared buffers, three tensor maps", 7, batch_of([&] {
                      with_maps->launch({{}, arguments, buffers, {&x, 1}, bindings}, stream);
                    })});
  }

  measure(ways, stream);
  fmt::print("{}: medians of {} interleaved batches of {} launches\n", manager.device().name,
             kRounds, kBatch);
  for (const Way& way : ways) {
    const double time = median(way.nanoseconds);
    fmt::print("{:<38}{:>8.0f} ns{:>8.3f}\n", way.name, time,
               time / median(ways[way.baseline].nanoseconds));
  }
}

}  // namespace
}  // namespace kiln

int main() {
  try {
    kiln::run();
  } catch (const kiln::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
