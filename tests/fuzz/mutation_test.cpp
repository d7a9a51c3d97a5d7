#include <gtest/gtest.h>

#include <random>

#include "fuzz/targets.h"

namespace kiln::fuzz {
namespace {

std::string mutated(std::string text, std::mt19937& random) {
  const std::size_t at = random() % text.size();
  switch (random() % 4) {
    case 0: return text.substr(0, at);
    case 1: return text.erase(at, 1 + random() % 8);
    case 2: return text.insert(at, text.substr(random() % text.size(), random() % 16));
    default: return text.replace(at, 1, 1, static_cast<char>(random()));
  }
}

// The fuzz targets without libFuzzer, so that every build runs them.
TEST(Readers, AcceptTheirSeedsAndSurviveMutations) {
  std::mt19937 random(1);
  for (const auto& [name, target] : targets()) {
    for (const std::string& seed : target.seeds()) {
      EXPECT_TRUE(target.accepts(seed)) << name;
      for (int i = 0; i < 200; ++i) {
        const std::string input = mutated(seed, random);
        EXPECT_NO_THROW(target.accepts(input)) << name << ": " << input;
      }
    }
  }
}

}  // namespace
}  // namespace kiln::fuzz
