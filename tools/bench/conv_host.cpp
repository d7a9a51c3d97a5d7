// What a convolution costs the host: planning, executing, and a new layer's first call.
// usage: bench_conv_host TABLE [SUITE...]
#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>

#include "bench/support.h"
#include "driver/owned.h"
#include "verify/device_data.h"

namespace kiln::bench {
namespace {

using driver::api;
using driver::check;

template <class Body>
double microseconds_each(int count, Body body) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < count; ++i) body();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start)
             .count() /
         count;
}

template <class Function>
Function function(const char* symbol, int version) {
  void* address = driver::find_function(symbol, version);
  if (address == nullptr) throw std::runtime_error(fmt::format("the driver has no {}", symbol));
  return reinterpret_cast<Function>(address);
}

// The launches of one execution, read back from a graph, to be made again without Kiln.
class BareLaunches {
 public:
  BareLaunches(const std::function<void()>& execute, Stream stream, const driver::Context& context)
      : graph_(context) {
    check(api().stream_begin_capture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "begin a capture");
    execute();
    check(api().stream_end_capture(stream, graph_.out()), "end a capture");
    const auto get_nodes = function<PFN_cuGraphGetNodes_v10000>("cuGraphGetNodes", 10000);
    const auto get_params =
        function<PFN_cuGraphKernelNodeGetParams_v12000>("cuGraphKernelNodeGetParams", 12000);
    const auto get_attribute =
        function<PFN_cuGraphKernelNodeGetAttribute_v11000>("cuGraphKernelNodeGetAttribute", 11000);
    std::vector<CUgraphNode> nodes(64);
    std::size_t count = nodes.size();
    check(get_nodes(graph_.get(), nodes.data(), &count), "list a graph's nodes");
    for (CUgraphNode node : std::span(nodes).first(count)) {
      auto& [params, cluster] = launches_.emplace_back();
      cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
      check(get_params(node, &params), "read a kernel node");
      check(get_attribute(node, cluster.id, &cluster.value), "read a kernel node's cluster");
    }
  }

  void run(Stream stream) {
    for (auto& [p, cluster] : launches_) {
      const auto& [x, y, z] = cluster.value.clusterDim;
      if (x * y * z > 1) {
        const CUlaunchConfig config{
            p.gridDimX,  p.gridDimY,       p.gridDimZ, p.blockDimX, p.blockDimY,
            p.blockDimZ, p.sharedMemBytes, stream,     &cluster,    1};
        check(api().launch_ex(&config, p.func, p.kernelParams, p.extra), "launch");
      } else {
        check(api().launch(p.func, p.gridDimX, p.gridDimY, p.gridDimZ, p.blockDimX, p.blockDimY,
                           p.blockDimZ, p.sharedMemBytes, stream, p.kernelParams, p.extra),
              "launch");
      }
    }
  }

 private:
  driver::OwnedGraph graph_;  // owns the arguments
  std::vector<std::pair<CUDA_KERNEL_NODE_PARAMS, CUlaunchAttribute>> launches_;
};

struct Figures {
  std::vector<double> first_call_ms, planning_us, execute_us, bare_us, ratio;
};

void measure(KernelManager& manager, const conv::Problem& problem, Stream stream,
             DeviceBuffer& memory, Figures& figures) {
  constexpr std::size_t kWorkspace = 256 << 20;
  constexpr int kBatch = 40;  // short enough that the driver's queue never fills
  const conv::PlanOptions options{.workspace_limit = kWorkspace};
  const tools::HostData data = tools::HostData::generate({problem}, tools::Fill::kGaussian, 1);
  const tools::DeviceData device(data, {.workspace = kWorkspace}, memory, stream);
  const Operands operands = device.operands(kWorkspace);
  synchronize(stream);

  const std::uint64_t compiles = manager.statistics().compiles;
  const double first_call = microseconds_each(1, [&] {
    conv::Plan(manager, problem, options).execute(operands, stream);
    synchronize(stream);
  });
  if (manager.statistics().compiles > compiles) figures.first_call_ms.push_back(first_call / 1e3);
  figures.planning_us.push_back(
      microseconds_each(2000, [&] { const conv::Plan again(manager, problem, options); }));

  // A plan with a workspace may hold copies and fills, whose order the kernels depend on.
  const conv::Plan plan(manager, problem, options);
  if (plan.workspace_size() > 0) return;
  const driver::ContextScope scope(stream, 0);
  const auto execute = [&] { plan.execute(operands, stream); };
  BareLaunches bare(execute, stream, scope.context());
  std::vector<double> ours;
  std::vector<double> theirs;
  for (int round = 0; round < 15; ++round) {
    ours.push_back(microseconds_each(kBatch, execute));
    synchronize(stream);
    theirs.push_back(microseconds_each(kBatch, [&] { bare.run(stream); }));
    synchronize(stream);
  }
  figures.execute_us.push_back(median(ours));
  figures.bare_us.push_back(median(theirs));
  figures.ratio.push_back(median(ours) / median(theirs));
}

void print(std::string_view label, const std::vector<double>& values) {
  if (values.empty()) return;
  fmt::print("{:<36}{:>10.2f}{:>10.2f}{:>8}\n", label, median(values), std::ranges::max(values),
             values.size());
}

void run(std::span<const std::string> arguments) {
  const std::vector<tools::Workload> workloads = forward_rows(arguments);
  const std::filesystem::path cache =
      std::filesystem::temp_directory_path() / fmt::format("kiln-cold-cache-{}", getpid());
  Figures figures;
  {
    KernelManager manager(
        {.cache_dir = cache, .pack_path = std::vector<std::filesystem::path>(), .tune = false});
    const OwnedStream stream;
    DeviceBuffer memory;
    for (const tools::Workload& workload : workloads)
      measure(manager, workload.problem, stream, memory, figures);
    fmt::print("{:<36}{:>10}{:>10}{:>8}\n", manager.device().name, "median", "worst", "layers");
  }
  std::filesystem::remove_all(cache);
  print("first call, cold cache (ms)", figures.first_call_ms);
  print("planning a seen problem (us)", figures.planning_us);
  print("execute (us)", figures.execute_us);
  print("bare launches of its kernels (us)", figures.bare_us);
  print("execute over bare launches", figures.ratio);
}

}  // namespace
}  // namespace kiln::bench

int main(int argc, char** argv) { return kiln::bench::guarded(argc, argv, kiln::bench::run); }
