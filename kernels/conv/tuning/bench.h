#pragma once

#include <memory>
#include <string>
#include <vector>

#include "conv/executable.h"
#include "kiln/memory.h"

namespace kiln::conv {

// Where find() runs its candidates. They write only to buffers of the bench's own.
class Bench {
 public:
  // Starts compiling the bench's own kernels.
  static void prepare(KernelManager& manager, const Request& request);

  // Reads the caller's inputs, if there are any, or else random ones.
  Bench(KernelManager& manager, const Request& request, const Operands* callers,
        std::size_t workspace, Stream stream);

  void set_expected(const Executable& baseline);
  // What is wrong with the candidate's output, or nothing.
  [[nodiscard]] std::string check(const Executable& candidate);
  [[nodiscard]] double time_us(const Executable& candidate);

 private:
  void run_once(const Executable& executable);

  KernelManager& manager_;
  const Request& request_;
  device::Scalars scalars_;
  OwnedStream stream_;
  DeviceBuffer memory_;
  std::vector<Operands> sets_;  // rotated through, so that the L2 isn't what is timed
  DevicePtr expected_;
  DevicePtr largest_;
  std::shared_ptr<Kernel> compare_;
};

}  // namespace kiln::conv
