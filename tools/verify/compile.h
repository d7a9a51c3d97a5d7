#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kiln/conv/algorithms.h"

namespace kiln::tools {

// `options`, held to one algorithm or candidate, and not tuned.
conv::PlanOptions forcing(conv::PlanOptions options, std::string name);

// Gathers the kernels of many plans, which compile in parallel from the moment they are added.
class CompileBatch {
 public:
  explicit CompileBatch(KernelManager& manager) : manager_(manager) {}

  void add(const conv::Plan& plan, bool with_fallbacks = false);
  void add(const std::vector<conv::KernelRef>& kernels, Arch arch);

  // Waits for them all. A failure is left to show where the kernel is used, unless `strict`.
  void wait(const std::function<void(std::size_t done, std::size_t total)>& progress = {},
            bool strict = false);

 private:
  KernelManager& manager_;
  std::vector<std::shared_future<CompiledKernel>> futures_;
};

// Whether the stream's context still works. A fault in a kernel ends that for good.
bool is_alive(Stream stream);

}  // namespace kiln::tools
