#pragma once

#include <array>

#include "kiln/conv/plan.h"
#include "pytorch/operand.h"
#include "pytorch/stock.h"

namespace kiln::pytorch {

// How much a caller wants Kiln.
enum class Demand : std::uint8_t {
  kNone,
  kIfFaster,  // once its kernel is ready, and not known or feared to be slower
  kForced,    // waiting for its kernel; PyTorch still takes what Kiln can't serve
  kRequired,  // the same, but PyTorch has no such operator, so a failure is the caller's
};

// One pass on PyTorch's tensors. An operator's kernel fills one in, and hands it to the Router.
class Call {
 public:
  Call(Device device, Demand demand, const Switches& switches)
      : device(device), demand(demand), switches(switches) {}

  // Adds an operand, which must outlive the call.
  void bind(OperandId id, Operand& operand) { bound_.at(count_++) = {id, &operand}; }
  // Sets the math mode from the switches. Call it once the problem's tensors are filled in.
  void apply_switches();

  // `workspace` is what the plan needs for `sizes`, which is null for its own. With no output
  // bound, it allocates one, for take_output().
  void execute(const conv::Plan& plan, const conv::Sizes* sizes, std::size_t workspace,
               Stream stream);
  [[nodiscard]] Tensor take_output() { return std::move(output_); }
  // The rest is for timing. This leaves a bound output alone, since it may be the residual too.
  void rehearse(const conv::Plan& plan, Stream stream);
  // The problem must be one that ATen's operators can state.
  void execute_on_pytorch() const;

  conv::Problem problem;
  conv::ExecuteOptions numbers;  // its sizes are ignored
  Device device;
  Demand demand;
  Switches switches;

 private:
  struct Bound {
    OperandId id = 0;
    Operand* operand = nullptr;
  };
  void launch(const conv::Plan& plan, const conv::Sizes* sizes, std::size_t workspace,
              Stream stream, bool rehearsal);
  [[nodiscard]] const Tensor& source(OperandId id) const;

  std::array<Bound, 32> bound_{};
  std::size_t count_ = 0;
  Tensor output_;
};

// x, or dy in the data and bias gradients.
const conv::Tensor& source_of(const conv::Problem& problem);
conv::MathMode math_for(const conv::Problem& problem, const Switches& switches);
// For a plan that was made for other sizes.
conv::Sizes sizes_of(const conv::Problem& problem);

}  // namespace kiln::pytorch
