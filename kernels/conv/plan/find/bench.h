#pragma once

#include <memory>
#include <string>
#include <vector>

#include "conv/plan/executable.h"
#include "kiln/memory.h"

namespace kiln::conv {

// What candidates are compared with: the plainest kernel, and a channel norm that is in place. It
// leaves out the output's activation if that comes last.
Steps baseline_steps(const Request& request);

// Where find() runs its candidates. They write only to buffers of the bench's own.
class Bench {
 public:
  // Starts compiling the bench's own kernels.
  static void prepare(KernelManager& manager, const Request& request);

  // Candidates are timed on the caller's inputs, if there are any. They are always checked on
  // random ones, where the error due is known and no zero, NaN or huge value hides a fault.
  Bench(KernelManager& manager, const Request& request, const Operands* callers,
        std::size_t workspace, Stream stream);

  // `baseline` runs baseline_steps().
  void set_expected(const Executable& baseline);
  // What is wrong with the candidate's outputs, or nothing. All but the main one and amax are
  // compared with what the plain passes make of the candidate's own main output.
  [[nodiscard]] std::string check(const Executable& candidate);
  [[nodiscard]] double time_us(const Executable& candidate);

 private:
  struct Expected {
    DevicePtr values;
    DevicePtr tally;
  };

  [[nodiscard]] Expected expected(const Operand& output) const;
  void run_once(const Executable& executable);
  void measure(const Operand& output);
  [[nodiscard]] std::string compare(const Operand& output);

  KernelManager& manager_;
  const Request& request_;
  device::Scalars first_scalars_;
  device::Scalars last_scalars_;
  OwnedStream stream_;
  DeviceBuffer memory_;
  Executable passes_;
  Operands checked_;
  Operands expected_;  // checked_, with other buffers for all the outputs but the main one
  std::vector<Operands> timed_;  // rotated through, so that the L2 isn't what is timed
  DevicePtr sums_;
  DevicePtr tallies_;  // the main output's, and one that the others take in turn
};

}  // namespace kiln::conv
