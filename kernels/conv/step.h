#pragma once

#include <cstddef>
#include <cstring>
#include <vector>

#include "conv/instantiation.h"
#include "conv/request.h"

namespace kiln::conv {

// The largest params struct of any kernel.
inline constexpr std::size_t kMaxParamBytes = 640;

// One launch, complete but for the operands' addresses and the scalars.
struct Step {
  struct Use {
    std::size_t operand;  // index into `operands`
    std::size_t offset;   // in the params
    std::optional<TensorMapRecipe> map;
  };

  Instantiation kernel;
  Geometry geometry;
  std::vector<std::byte> params;  // they start with a device::Params
  std::vector<Operand> operands;  // the output first
  std::vector<Use> uses;

  // Passes one of the operands as a tensor map too.
  void add_map(const Operand& operand, std::size_t offset, const TensorMapRecipe& recipe);
};

using Steps = std::vector<Step>;

// A dependent launch of `kernel`, with the request's operands bound to the pointers of the
// device::Params that `params` starts with.
Step make_step(const KernelTemplate& kernel, const Request& request, Geometry geometry,
               std::span<const std::byte> params);

template <class Params>
Step make_step(const KernelTemplate& kernel, const Request& request, const Geometry& geometry,
               const Params& params) {
  static_assert(sizeof(Params) <= kMaxParamBytes);
  return make_step(kernel, request, geometry,
                   std::span<const std::byte>(std::as_bytes(std::span(&params, 1))));
}

// A workspace may have any address, so a plan asks for room to align it.
inline constexpr std::size_t kWorkspaceAlignment = 256;

constexpr std::size_t workspace_for(std::size_t bytes) {
  return bytes == 0 ? 0 : bytes + kWorkspaceAlignment;
}
std::size_t workspace_of(const Steps& steps);

}  // namespace kiln::conv
