// A framework's backend in small: it loads each node's kernel from a pack on disk, allocates what
// the kernels ask for, and launches them by inputs, workspaces and outputs. The graph is a softmax.
// usage: graph_executor [PACK]
#include <kiln/manager.h>
#include <kiln/memory.h>

#include <cmath>
#include <exception>
#include <iostream>
#include <map>
#include <string>
#include <vector>

namespace {

struct Node {
  std::string pack;
  std::string kernel;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::vector<kiln::Value> scalars;
};

struct Graph {
  std::map<std::string, std::size_t> tensors;  // bytes
  std::vector<Node> nodes;                     // in the order that they run
};

class Executor {
 public:
  // All that is slow happens here, so run() neither compiles nor allocates.
  Executor(kiln::KernelManager& manager, const Graph& graph, kiln::Stream stream) {
    for (const auto& [name, bytes] : graph.tensors) tensors_[name] = allocate(bytes, stream);
    for (const Node& node : graph.nodes) {
      Step step{.kernel = manager.get(kiln::KernelPack::open(node.pack), node.kernel),
                .scalars = node.scalars};
      step.kernel->preload(stream);
      for (const std::string& name : node.inputs) step.inputs.push_back(tensor(name));
      for (const std::string& name : node.outputs) step.outputs.push_back(tensor(name));
      for (const std::size_t bytes : step.kernel->workspace_sizes(step.scalars, stream)) {
        step.workspaces.push_back(allocate(bytes, stream));
      }
      steps_.push_back(std::move(step));
    }
  }

  void run(kiln::Stream stream) const {
    for (const Step& step : steps_) {
      step.kernel->launch({step.inputs, step.workspaces, step.outputs, step.scalars}, stream);
    }
  }

  [[nodiscard]] kiln::DevicePtr tensor(const std::string& name) const { return tensors_.at(name); }

 private:
  struct Step {
    std::shared_ptr<kiln::Kernel> kernel;
    std::vector<kiln::DevicePtr> inputs, workspaces, outputs;
    std::vector<kiln::Value> scalars;
  };

  kiln::DevicePtr allocate(std::size_t bytes, kiln::Stream stream) {
    return memory_.emplace_back(bytes, stream).get();
  }

  std::vector<kiln::DeviceBuffer> memory_;
  std::map<std::string, kiln::DevicePtr> tensors_;
  std::vector<Step> steps_;
};

Graph softmax(const std::string& pack, int n) {
  const std::size_t bytes = n * sizeof(float);
  return {.tensors = {{"x", bytes}, {"e", bytes}, {"total", sizeof(float)}, {"y", bytes}},
          .nodes = {{pack, "exponential", {"x"}, {"e"}, {n}},
                    {pack, "sum", {"e"}, {"total"}, {n}},
                    {pack, "divide", {"e", "total"}, {"y"}, {n}}}};
}

}  // namespace

int main(int argc, char** argv) try {
  constexpr int kCount = 1000;
  const Graph graph = softmax(argc > 1 ? argv[1] : "examples/softmax.kpack", kCount);
  kiln::KernelManager manager;
  if (kiln::device_count() == 0) {
    for (const Node& node : graph.nodes) {
      manager.compile(kiln::KernelPack::open(node.pack), node.kernel, kiln::Arch::parse("sm_80"));
    }
    std::cout << "There is no GPU, so the graph was compiled but not run.\n";
    return 0;
  }

  const kiln::OwnedStream stream;
  const Executor executor(manager, graph, stream);
  std::vector<float> values(kCount);
  values[0] = std::log(kCount - 1.0F);  // as likely as all the others together
  kiln::copy_to_device(executor.tensor("x"), values.data(), graph.tensors.at("x"), stream);
  executor.run(stream);
  kiln::copy_to_host(values.data(), executor.tensor("y"), graph.tensors.at("y"), stream);
  std::cout << "The first probability is " << values[0] << ", and should be 0.5\n";
  return std::abs(values[0] - 0.5F) < 1e-5F ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
