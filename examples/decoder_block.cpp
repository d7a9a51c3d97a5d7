// The residual block of an image decoder, with no framework:
//
//   x = conv(latent)
//   h = conv(silu(group_norm(x)))
//   y = x + conv(silu(group_norm(h)))
//
// That is three plans and no other kernel. Each convolution takes the statistics of its output and
// turns them into an a and b, with which the next one normalises its input. The result is compared
// with the same steps on the CPU. With no GPU, this only plans them.
#include <kiln/conv.h>
#include <kiln/memory.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <functional>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

namespace conv = kiln::conv;

namespace {

constexpr std::int64_t kImages = 2, kChannels = 32, kSize = 8, kTaps = 3, kGroups = 8;
constexpr std::int64_t kPixels = kSize * kSize, kElements = kImages * kPixels * kChannels;
constexpr double kEpsilon = 1e-6;

using Values = std::vector<float>;  // images and filters are channels-last

Values random_values(std::int64_t count, float mean, float deviation, std::mt19937& random) {
  std::normal_distribution<float> normal(mean, deviation);
  Values values(count);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

// A convolution, and the group norm of its output.
struct Weights {
  explicit Weights(std::mt19937& random)
      : filter(random_values(kChannels * kTaps * kTaps * kChannels, 0, 0.05F, random)),
        bias(random_values(kChannels, 0, 1, random)),
        norm_weight(random_values(kChannels, 1, 0.2F, random)),
        norm_bias(random_values(kChannels, 0, 0.2F, random)) {}

  Values filter, bias, norm_weight, norm_bias;
};

// On the GPU.

struct Block {
  conv::Plan enter, first, second;
};

Block plan_block(kiln::KernelManager& manager, const conv::PlanOptions& options) {
  const auto tensor = [](const kiln::Dims& shape) {
    return conv::Tensor::packed(kiln::DataType::kF32, shape, conv::Layout::kChannelsLast);
  };
  const conv::Tensor image = tensor({kImages, kChannels, kSize, kSize});
  const conv::Problem enter{
      .x = image,
      .w = tensor({kChannels, kChannels, kTaps, kTaps}),
      .y = image,
      .window = {.pad_low = {1}},
      .epilogue = {.bias = true},
      .statistics = {{.per = conv::Per::kImageAndChannel, .norm_groups = kGroups, .affine = true}}};
  conv::Problem first = enter;
  first.prologue = {.a = true,
                    .b = true,
                    .per = conv::Per::kImageAndChannel,
                    .activation = conv::Activation::kSilu};
  conv::Problem second = first;
  second.epilogue.residual = image;
  second.statistics.reset();  // a decoder would keep them, for its next block
  return {{manager, enter, options}, {manager, first, options}, {manager, second, options}};
}

// Owns the memory of one run.
class Device {
 public:
  kiln::DevicePtr upload(const Values& values) {
    const kiln::DevicePtr memory = allocate(values.size() * sizeof(float));
    kiln::copy_to_device(memory, values.data(), values.size() * sizeof(float), stream_);
    return memory;
  }

  Values download(kiln::DevicePtr image) const {
    Values values(kElements);
    kiln::copy_to_host(values.data(), image, values.size() * sizeof(float), stream_);
    return values;
  }

  // Returns the operands, with the weights and new outputs among them.
  kiln::Operands run(const conv::Plan& plan, const Weights& weights, kiln::Operands operands) {
    operands.set(conv::kW, upload(weights.filter)).set(conv::kBias, upload(weights.bias));
    if (plan.problem().statistics) {
      operands.set(conv::kNormWeight, upload(weights.norm_weight))
          .set(conv::kNormBias, upload(weights.norm_bias));
    }
    for (const conv::OperandInfo& operand : conv::operands_of(plan.problem())) {
      if (operand.role == kiln::Role::kOutput)
        operands.set(operand.id, allocate(operand.tensor.span_bytes()));
    }
    operands.workspace(allocate(plan.workspace_size()), plan.workspace_size());
    plan.execute(operands, stream_, {.scalars = {.epsilon = kEpsilon}});
    return operands;
  }

 private:
  kiln::DevicePtr allocate(std::size_t bytes) {
    return buffers_.emplace_back(bytes, stream_).get();
  }

  std::vector<kiln::DeviceBuffer> buffers_;
  kiln::OwnedStream stream_;  // last, so that it waits before the buffers are freed
};

// One layer's outputs as the next one's inputs.
kiln::Operands following(const kiln::Operands& layer) {
  return kiln::Operands{}
      .set(conv::kX, layer.at(conv::kY))
      .set(conv::kPrologueA, layer.at(conv::kNextA))
      .set(conv::kPrologueB, layer.at(conv::kNextB));
}

Values block_on_gpu(const Block& block, const Values& latent, const std::vector<Weights>& weights) {
  Device device;
  const kiln::Operands x =
      device.run(block.enter, weights[0], kiln::Operands{}.set(conv::kX, device.upload(latent)));
  const kiln::Operands h = device.run(block.first, weights[1], following(x));
  const kiln::Operands y =
      device.run(block.second, weights[2], following(h).set(conv::kZ, x.at(conv::kY)));
  return device.download(y.at(conv::kY));
}

// On the CPU.

Values convolve(const Values& x, const Weights& weights) {
  Values y(kElements);
  for (std::int64_t i = 0; i < kElements; ++i) {
    const std::int64_t k = i % kChannels, pixel = i / kChannels;
    double sum = weights.bias[k];
    for (std::int64_t tap = 0; tap < kTaps * kTaps; ++tap) {
      const std::int64_t down = tap / kTaps - 1, across = tap % kTaps - 1;
      const std::int64_t row = pixel / kSize % kSize + down, column = pixel % kSize + across;
      if (row < 0 || row >= kSize || column < 0 || column >= kSize) continue;
      const float* input = &x[(pixel + down * kSize + across) * kChannels];
      sum = std::inner_product(input, input + kChannels,
                               &weights.filter[(k * kTaps * kTaps + tap) * kChannels], sum);
    }
    y[i] = static_cast<float>(sum);
  }
  return y;
}

Values norm_and_silu(Values x, const Weights& weights) {
  constexpr std::int64_t kCount = kPixels * kChannels / kGroups;
  const auto group_of = [](std::int64_t i) {
    return i / (kPixels * kChannels) * kGroups + i % kChannels / (kChannels / kGroups);
  };
  std::vector<double> mean(kImages * kGroups), variance(kImages * kGroups);
  for (std::int64_t i = 0; i < kElements; ++i) mean[group_of(i)] += x[i] / double{kCount};
  for (std::int64_t i = 0; i < kElements; ++i)
    variance[group_of(i)] += std::pow(x[i] - mean[group_of(i)], 2) / kCount;
  for (std::int64_t i = 0; i < kElements; ++i) {
    const double normal = (x[i] - mean[group_of(i)]) / std::sqrt(variance[group_of(i)] + kEpsilon);
    const double v = normal * weights.norm_weight[i % kChannels] + weights.norm_bias[i % kChannels];
    x[i] = static_cast<float>(v / (1 + std::exp(-v)));
  }
  return x;
}

Values block_on_cpu(const Values& latent, const std::vector<Weights>& weights) {
  const Values x = convolve(latent, weights[0]);
  const Values h = convolve(norm_and_silu(x, weights[0]), weights[1]);
  Values y = convolve(norm_and_silu(h, weights[1]), weights[2]);
  std::ranges::transform(x, y, y.begin(), std::plus{});
  return y;
}

}  // namespace

int main() try {
  kiln::KernelManager manager;
  conv::PlanOptions options;
  const bool has_gpu = kiln::device_count() > 0;
  if (!has_gpu) options.device = kiln::DeviceInfo::named("h100");
  const Block block = plan_block(manager, options);
  std::cout << "enter: " << block.enter.name() << "\nfirst: " << block.first.name()
            << "\nsecond: " << block.second.name() << '\n';
  if (!has_gpu) {
    std::cout << "There is no GPU, so nothing was launched.\n";
    return 0;
  }

  std::mt19937 random(1);
  const Values latent = random_values(kElements, 0, 1, random);
  const std::vector weights = {Weights(random), Weights(random), Weights(random)};
  const Values actual = block_on_gpu(block, latent, weights);
  const Values expected = block_on_cpu(latent, weights);
  const bool right = std::ranges::equal(actual, expected,
                                        [](float a, float b) { return std::abs(a - b) < 1e-4F; });
  std::cout << (right ? "Every output is within 1e-4 of the CPU's.\n" : "The result is wrong.\n");
  return right ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
