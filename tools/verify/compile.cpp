#include "verify/compile.h"

#include "kiln/error.h"
#include "kiln/memory.h"

namespace kiln::tools {

conv::PlanOptions forcing(conv::PlanOptions options, std::string name) {
  options.algorithm = std::move(name);
  options.tune = false;
  return options;
}

void CompileBatch::add(const conv::Plan& plan, bool with_fallbacks) {
  add(plan.kernels(with_fallbacks), plan.device().arch);
}

void CompileBatch::add(const std::vector<conv::KernelRef>& kernels, Arch arch) {
  for (const conv::KernelRef& kernel : kernels) {
    futures_.push_back(manager_.compile_async(kernel.pack, kernel.name, arch));
  }
}

void CompileBatch::wait(const std::function<void(std::size_t, std::size_t)>& progress,
                        bool strict) {
  for (std::size_t i = 0; i < futures_.size(); ++i) {
    if (progress) progress(i, futures_.size());
    futures_[i].wait();
    if (strict) futures_[i].get();
  }
}

bool is_alive(Stream stream) {
  try {
    synchronize(stream);
    return true;
  } catch (const Error&) {
    return false;
  }
}

}  // namespace kiln::tools
