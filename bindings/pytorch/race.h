#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "kiln/stopwatch.h"
#include "pytorch/call.h"

namespace kiln::pytorch {

// Times plans against each other or against PyTorch's kernel, in the caller's stream and without
// waiting for it. conv::find() can't serve: it waits, and from another thread its timings would
// share the GPU with the model, and its graph capture would break torch.cuda.synchronize().
class Race {
 public:
  Race(std::vector<conv::Plan> plans, bool against_pytorch, double estimated_us)
      : plans_(std::move(plans)), against_pytorch_(against_pytorch), estimated_us_(estimated_us) {}

  // The first step queues every run. A later one finds them done, and alone returns microseconds
  // for each plan and then for PyTorch: infinity for any that couldn't run.
  std::optional<std::vector<double>> step(Call& call, Stream stream);

  [[nodiscard]] const std::vector<conv::Plan>& plans() const { return plans_; }
  [[nodiscard]] bool is_against_pytorch() const { return against_pytorch_; }
  // cuDNN's mode while it was timed. Ask once step() has returned the times.
  [[nodiscard]] bool ran_in_benchmark_mode() const { return benchmark_; }

 private:
  void start(Call& call, Stream stream);
  [[nodiscard]] int runs() const;

  const std::vector<conv::Plan> plans_;
  const bool against_pytorch_;
  const double estimated_us_;

  std::mutex mutex_;                          // guards the rest
  std::vector<std::vector<Stopwatch>> laps_;  // of each contender; none for one that failed
  bool benchmark_ = false;
  bool finished_ = false;
};

// Whether PyTorch's switches now give it the kernel that a call with this problem would get.
bool can_run_alone(const Race& race, const conv::Problem& problem);
// Steps through a race on random tensors, and waits for it.
std::optional<std::vector<double>> run_alone(Race& race, const conv::Problem& problem,
                                             Device device);

}  // namespace kiln::pytorch
