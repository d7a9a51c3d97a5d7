// Runs the filter of tiled.kpack on a random image, and checks it. See docs/tutorial.md.
//   tiled_filter PACK HEIGHT WIDTH [tune]
#include <kiln/memory.h>
#include <kiln/tuner.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr int kTaps = 5;

std::vector<float> random_values(std::size_t count) {
  std::mt19937 random(count);
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return uniform(random); });
  return values;
}

std::size_t count_wrong(const std::vector<float>& x, const std::vector<float>& weights,
                        const std::vector<float>& y, long height, long width) {
  std::size_t wrong = 0;
  for (long pixel = 0; pixel < height * width; ++pixel) {
    double sum = 0;
    for (int tap = 0; tap < kTaps * kTaps; ++tap) {
      const long row = pixel / width + tap / kTaps - kTaps / 2;
      const long column = pixel % width + tap % kTaps - kTaps / 2;
      if (row < 0 || row >= height || column < 0 || column >= width) continue;
      sum += double{weights[tap]} * x[row * width + column];
    }
    wrong += std::abs(y[pixel] - sum) < 1e-4 ? 0 : 1;
  }
  return wrong;
}

bool run(const char* path, int height, int width, bool tune) {
  kiln::KernelManager manager;
  const auto pack = kiln::KernelPack::open(path);
  const kiln::OwnedStream stream;

  const std::vector<float> image = random_values(static_cast<std::size_t>(height) * width);
  const std::size_t bytes = image.size() * sizeof(float);
  const kiln::DeviceBuffer x(bytes, stream);
  const kiln::DeviceBuffer y(bytes, stream);
  kiln::copy_to_device(x.get(), image.data(), bytes, stream);

  // The table belongs to the pack, so this reaches every variant of the kernel.
  const kiln::StaticValues with = {{"T", kiln::type<float>()}};
  const std::vector<float> weights = random_values(kTaps * kTaps);
  manager.get(pack, "filter", {.with = with})
      ->write_variable("weights", weights.data(), weights.size() * sizeof(float), stream);

  const kiln::TuneOptions options{.with = with, .stream = stream};
  if (tune) {
    for (const kiln::Trial& trial :
         kiln::tune(manager, pack, "filter", {x.get(), y.get(), height, width}, options)) {
      std::printf("%8.2f us  %s %s\n", trial.microseconds, trial.name.c_str(),
                  trial.message.c_str());
    }
  }
  const kiln::TunedKernel best = kiln::choose(manager, pack, "filter", {height, width}, options);
  best.kernel->launch(stream, x.get(), y.get(), height, width);

  std::vector<float> result(image.size());
  kiln::copy_to_host(result.data(), y.get(), bytes, stream);
  const std::size_t wrong = count_wrong(image, weights, result, height, width);
  std::printf("%s\n%zu wrong pixels, %lu compiles\n", best.description.c_str(), wrong,
              manager.statistics().compiles);
  return wrong == 0;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4 && (argc != 5 || std::string(argv[4]) != "tune")) {
    std::fputs("usage: tiled_filter PACK HEIGHT WIDTH [tune]\n", stderr);
    return 2;
  }
  try {
    return run(argv[1], std::stoi(argv[2]), std::stoi(argv[3]), argc == 5) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
