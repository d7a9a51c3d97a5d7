#pragma once

#include "conv/launch/algorithm.h"

namespace kiln::conv {

// The workspace and the merge that statistics, or a derivative's sums, add to a convolution's
// kernel. With no slots it adds nothing.
class MomentSlots {
 public:
  MomentSlots(const Request& request, i64 slots);

  [[nodiscard]] std::size_t workspace() const { return workspace_for(bytes_); }
  [[nodiscard]] bool fits() const { return workspace() <= request_.workspace_limit; }
  [[nodiscard]] Cost cost() const;
  // Adds both to the kernel's variant, and keeps that in `all` if its workspace is allowed.
  void offer(Variant variant, std::vector<Variant>& all) const;

  // The request with what is left of its workspace.
  [[nodiscard]] Request rest() const { return request_.after_scratch(bytes_); }
  // Adds the merge to steps that were made for rest(), and end in that kernel. `offset` is as for
  // bind_moments().
  [[nodiscard]] std::optional<Steps> finish(Steps steps, std::size_t offset = 0) const;

 private:
  const Request& request_;
  i64 slots_;
  std::size_t bytes_;
};

}  // namespace kiln::conv
