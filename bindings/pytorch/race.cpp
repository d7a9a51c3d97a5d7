#include "pytorch/race.h"

#include <deque>
#include <limits>
#include <random>

#include "kiln/log.h"
#include "kiln/memory.h"

namespace kiln::pytorch {
namespace {

constexpr int kLaps = 3;
constexpr double kLapUs = 100;
constexpr int kMaxRuns = 4;  // in a lap

// Work queued ahead of each lap, so that the host stays ahead and only the GPU's time is counted.
constexpr std::size_t kBallastBytes = std::size_t{32} << 20;
constexpr int kBallastFills = 12;

// Zeros can run faster than real data. These bits are finite and near 1 in every type.
Tensor random_tensor(const conv::Tensor& layout, Device device, Stream stream) {
  constexpr std::size_t kSeedWords = 1 << 14;
  std::vector<std::uint16_t> seed(kSeedWords);
  std::ranges::generate(seed,
                        [bits = std::mt19937()]() mutable { return (bits() & 0x83ff) | 0x3c00; });

  Tensor tensor = Tensor::empty(layout, device);
  const DevicePtr start = tensor.address();
  const std::int64_t bytes = layout.span_bytes();
  std::int64_t filled = std::min<std::int64_t>(bytes, 2 * kSeedWords);
  copy_to_device(start, seed.data(), filled, stream);
  for (; filled < bytes; filled *= 2)
    copy_on_device(start + filled, start, std::min(filled, bytes - filled), stream);
  return tensor;
}

}  // namespace

int Race::runs() const {
  return static_cast<int>(std::clamp(kLapUs / std::max(estimated_us_, 1.0), 1.0, 1.0 * kMaxRuns));
}

void Race::start(Call& call, Stream stream) {
  laps_.resize(plans_.size() + (against_pytorch_ ? 1 : 0));
  benchmark_ = call.switches.benchmark;
  Tensor ballast;
  const auto run = [&](std::size_t i) {
    i == plans_.size() ? call.execute_on_pytorch() : call.rehearse(plans_[i], stream);
  };
  for (int lap = 0; lap < kLaps; ++lap) {
    for (std::size_t i = 0; i < laps_.size(); ++i) {
      if (std::cmp_less(laps_[i].size(), lap)) continue;
      try {
        if (!ballast) ballast = Tensor::workspace(kBallastBytes, call.device);
        if (lap == 0) run(i);  // loads its code
        for (int fill = 0; fill < kBallastFills; ++fill) ballast.zero();
        Stopwatch watch(stream);
        for (int left = runs(); left > 0; --left) run(i);
        watch.stop();
        laps_[i].push_back(std::move(watch));
      } catch (const std::exception& error) {  // PyTorch's too
        log(LogLevel::kInfo, std::string("a kernel couldn't be timed: ") + error.what());
        laps_[i].clear();
      }
    }
  }
}

std::optional<std::vector<double>> Race::step(Call& call, Stream stream) {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || finished_) return std::nullopt;
  if (laps_.empty()) {
    start(call, stream);
    return std::nullopt;
  }
  std::vector<double> times;
  for (const std::vector<Stopwatch>& laps : laps_) {
    // The least, since other streams and processes can only add to a lap.
    double best = std::numeric_limits<double>::infinity();
    for (const Stopwatch& watch : laps) {
      const std::optional<double> microseconds = watch.microseconds();
      if (!microseconds) return std::nullopt;
      best = std::min(best, *microseconds / runs());
    }
    times.push_back(best);
  }
  finished_ = true;
  return times;
}

bool can_run_alone(const Race& race, const conv::Problem& problem) {
  const Switches now = Switches::current();
  return !race.is_against_pytorch() ||
         (now.cudnn && !now.deterministic && math_for(problem, now) == problem.math);
}

std::optional<std::vector<double>> run_alone(Race& race, const conv::Problem& problem,
                                             Device device) {
  const DeviceGuard guard(device);
  Stream stream = device.stream();
  Call call(device, Demand::kRequired, Switches::current());
  call.problem = problem;
  std::deque<Tensor> tensors;
  std::deque<Operand> operands;
  const std::vector<conv::OperandInfo> all = conv::operands_of(problem);
  for (const conv::OperandInfo& each :
       std::span(all).subspan(1)) {  // a rehearsal has its own output
    const conv::Tensor& given = each.tensor;
    const conv::Tensor layout =
        given.strides.empty()
            ? conv::Tensor::packed(given.type, given.shape, conv::Layout::kChannelsFirst)
            : given;
    call.bind(each.id,
              operands.emplace_back(tensors.emplace_back(random_tensor(layout, device, stream))));
  }
  if (auto times = race.step(call, stream)) return times;
  synchronize(stream);
  return race.step(call, stream);
}

}  // namespace kiln::pytorch
