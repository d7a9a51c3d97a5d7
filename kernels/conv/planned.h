#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "conv/executable.h"
#include "conv/selection.h"

namespace kiln::conv {

// Of the fields that most often tell two problems apart.
struct ProblemHash {
  std::size_t operator()(const Problem& problem) const;
};

// The plan of one convolution: its choice, and what stands in for that at other sizes or
// alignments. It holds no manager, since the manager's cache holds it.
class Planned {
 public:
  // `problem` is validated, and has no second convolution.
  Planned(KernelManager& manager, const Problem& problem, const PlanOptions& options,
          const DeviceInfo& device);

  // `resized` is the validated problem at other sizes, or null.
  void execute(KernelManager& manager, const Problem* resized, const Operands& operands,
               const Scalars& scalars, Stream stream) const;
  [[nodiscard]] std::size_t workspace_size(KernelManager& manager, const Problem* resized) const;

  [[nodiscard]] const Executable& executable() const { return *own_; }
  [[nodiscard]] std::vector<KernelRef> fallback_kernels(KernelManager& manager) const;
  [[nodiscard]] std::string describe() const;

 private:
  using Shared = std::shared_ptr<const Executable>;
  struct Alternatives {
    Shared aligned;
    Shared misaligned;
  };

  [[nodiscard]] Choice choose(KernelManager& manager, const Request& request);
  [[nodiscard]] Shared alternative(KernelManager& manager, const Problem& problem,
                                   bool aligned) const;
  [[nodiscard]] Shared general(KernelManager& manager, const Problem& problem,
                               Request request) const;

  Problem problem_;
  PlanOptions options_;
  DeviceInfo device_;
  bool tuned_ = false;
  Choice choice_;
  Shared own_;

  mutable std::mutex mutex_;
  mutable std::unordered_map<Problem, Alternatives, ProblemHash> alternatives_;
};

}  // namespace kiln::conv
