#pragma once

#include <map>
#include <vector>

#include "kiln/conv/plan.h"
#include "kiln/memory.h"
#include "verify/expectation.h"

namespace kiln::tools {

struct Placement {
  std::size_t workspace = 0;  // the most that any plan will ask for
  // Bytes past a 256-byte boundary, by operand.
  std::map<OperandId, std::size_t> misalignment;
  std::size_t workspace_misalignment = 0;
  // How many sets of the tensors there are. They share the workspace.
  std::size_t sets = 1;
};

// A call's tensors on the GPU, each between guard bands of NaN.
class DeviceData {
 public:
  // Lives in `memory`, which is replaced if it is too small, so that many calls can share one
  // allocation in turn. It and `data` must outlive this object.
  DeviceData(const HostData& data, const Placement& placement, DeviceBuffer& memory, Stream stream);

  [[nodiscard]] Operands operands(std::size_t workspace, std::size_t set = 0) const;
  [[nodiscard]] conv::ExecuteOptions execute_options() const;

  // These work on the first set. reset() fills the workspace with NaN, and each output too unless
  // the call reads it.
  void reset(std::size_t workspace) const;
  [[nodiscard]] HostTensor download(OperandId id) const;
  [[nodiscard]] HostTensor output() const { return download(output_); }
  [[nodiscard]] Outputs outputs() const;
  // Says which guard band of an output or the workspace was written, if any.
  [[nodiscard]] std::string check_guards(std::size_t workspace) const;
  // Compares the outputs as they stand, and checks the guards.
  [[nodiscard]] Verdict check(const Expectation& expectation, std::size_t workspace,
                              Accuracy accuracy = {}) const;

  // Resets, executes and checks.
  [[nodiscard]] Verdict verify(const conv::Plan& plan, const Expectation& expectation) const;

  // Device microseconds for one execution, rotating through the sets.
  [[nodiscard]] double time(const conv::Plan& plan, const TimingOptions& options = {}) const;

 private:
  struct Slot {
    std::int64_t offset = 0;  // within a set
    conv::Tensor tensor;
  };
  [[nodiscard]] DevicePtr address(OperandId id, std::size_t set = 0) const;
  // The input that shares the output's memory, if there is one.
  [[nodiscard]] const HostTensor* old_output() const;

  const HostData& data_;
  Stream stream_;
  std::vector<Operand> outputs_;
  OperandId output_;  // the main one
  std::map<OperandId, Slot> slots_;
  std::size_t sets_;
  std::int64_t set_bytes_ = 0;
  DevicePtr base_;
  DevicePtr workspace_;
};

// Enough sets that a pass through them doesn't fit in the L2 cache: 128 MiB, in 2 to 24 sets.
std::size_t sets_for_timing(std::int64_t bytes_per_call);

// What the candidate of this name is allowed, for any algorithm that it is made of.
Accuracy accuracy_of(std::string_view candidate);

}  // namespace kiln::tools
