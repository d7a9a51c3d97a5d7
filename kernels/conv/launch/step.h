#pragma once

#include <array>
#include <cstddef>

#include <vector>

#include "conv/launch/instantiation.h"
#include "conv/problem/request.h"

namespace kiln::conv {

// The largest params struct of any kernel.
inline constexpr std::size_t kMaxParamBytes = 1536;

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
  bool output_is_z = false;  // so it is read too, unless beta is 0
  // Where in the params the scalars of a pair's first and second convolutions go.
  std::array<std::optional<std::size_t>, 2> scalars;

  // Passes an operand as a pointer, or as a tensor map.
  void bind(const Operand& operand, std::size_t offset,
            const std::optional<TensorMapRecipe>& map = {});
};

using Steps = std::vector<Step>;

// A dependent launch of `kernel`, with the request's operands bound to the pointers of the
// device::Params that `params` starts with. For a pair, `params` is a Chain of two such structs.
Step make_step(const KernelTemplate& kernel, const Request& request, Geometry geometry,
               std::span<const std::byte> params);

template <class Params>
Step make_step(const KernelTemplate& kernel, const Request& request, const Geometry& geometry,
               const Params& params) {
  static_assert(sizeof(Params) <= kMaxParamBytes);
  return make_step(kernel, request, geometry,
                   std::span<const std::byte>(std::as_bytes(std::span(&params, 1))));
}

// The same for a kernel that takes a Chain: of `first` alone, unless the request is a pair.
template <class Each>
Step make_chain_step(const KernelTemplate& kernel, const Request& request, const Geometry& geometry,
                     const Each& first, const Each& second) {
  if (!request.second) return make_step(kernel, request, geometry, first);
  return make_step(kernel, request, geometry, device::Chain<Each, 2>{first, second});
}

constexpr std::size_t workspace_for(std::size_t bytes) {
  return bytes == 0 ? 0 : bytes + kWorkspaceAlignment;
}
std::size_t workspace_of(const Steps& steps);

}  // namespace kiln::conv
