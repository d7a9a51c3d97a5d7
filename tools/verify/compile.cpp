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
  for (const conv::KernelRef& kernel : plan.kernels(with_fallbacks)) {
    futures_.push_back(manager_.compile_async(kernel.pack, kernel.name, plan.device().arch));
  }
}

void CompileBatch::add_shortlist(const conv::Problem& problem, const conv::PlanOptions& options,
                                 const conv::FindOptions& find_options) {
  const DeviceInfo& device = options.device ? *options.device : manager_.device();
  for (const conv::Candidate& candidate : conv::shortlist(problem, device, options, find_options)) {
    add(conv::Plan(manager_, problem, forcing(options, candidate.name)));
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
