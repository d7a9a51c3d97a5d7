#pragma once

#include <memory>
#include <string>
#include <vector>

#include "conv/launch/step.h"
#include "kiln/conv/plan.h"

namespace kiln::conv {

// In blocks; 1 if no step has clusters.
int largest_cluster(const Steps& steps);

// Steps with their kernels, ready to launch. Immutable.
class Executable {
 public:
  // Compiles nothing.
  Executable(KernelManager& manager, std::string name, Steps steps);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;

  // Allocates nothing, and trusts the operands.
  void run(const Operands& operands, const device::Scalars& first, Stream stream,
           const device::Scalars& second = {}) const;
  // Whether every tensor starts on a multiple of kVectorBytes. Throws for an operand that is
  // missing, that no kernel could use, or that overlaps what is written.
  [[nodiscard]] bool check_operands(const Operands& operands) const;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] std::size_t workspace() const { return workspace_; }
  [[nodiscard]] int cluster() const { return cluster_; }
  [[nodiscard]] const Steps& steps() const { return steps_; }
  [[nodiscard]] std::vector<KernelRef> kernels() const;
  void preload(Stream stream) const;

 private:
  struct Prepared {
    std::shared_ptr<Kernel> kernel;
    std::vector<BufferView> views;
    std::vector<BufferView> accumulating_views;  // the output is read too
    std::vector<Binding> bindings;               // they point into steps_
  };

  // An operand that the caller gives.
  struct Given {
    const Operand* operand;  // in steps_
    std::uint64_t bytes;     // from its first element to the end of its last
  };

  void add_given(bool outputs);
  void check_overlap(const Operands& operands, std::span<const std::uint64_t> addresses) const;

  std::string name_;
  Steps steps_;
  std::vector<Prepared> prepared_;
  std::vector<Given> given_;  // the main output, the other outputs, and then the inputs
  std::size_t outputs_ = 0;
  OperandId residual_ = kZ;  // that of the last convolution
  std::size_t workspace_;
  int cluster_;  // the largest
};

// Throws an Error that names a missing operand.
DevicePtr required(const Operands& operands, OperandId id, std::string_view name);

// With the defaults filled in.
device::Scalars resolve(const Scalars& scalars, const Problem& problem);
// The same for a pair's second convolution. The norms' numbers are given with the first one's.
device::Scalars resolve_second(const ExecuteOptions& options, const Problem& problem);

}  // namespace kiln::conv
