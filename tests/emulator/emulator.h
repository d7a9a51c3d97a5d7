#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/launch.h"

// Runs PTX on the CPU, and stops at what a GPU would fault on or get wrong only now and then.
// docs/building.md says what it checks and what it can't show.
namespace kiln::emulator {

// Its message names the kernel, the line of PTX and the thread.
class Fault : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Host memory that a kernel may use as global memory.
struct Region {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
};

inline constexpr Region kEverywhere{0, ~std::uint64_t{0}};

struct Options {
  std::uint64_t seed = 0;  // of the order in which blocks, warps and copies run
  bool check_races = true;
  bool profile = false;
};

struct Run {
  Geometry geometry;
  std::vector<std::string> params;  // their bytes
  std::vector<Region> memory;
  // What the kernel before may still write. A dependent launch may read all else before its wait.
  Region unsettled = kEverywhere;
  Options options;
};

struct Outcome {
  Region unsettled;     // for the next run
  std::string profile;  // if the options ask for it
};

struct Program;

class Kernel {
 public:
  // An instruction that the emulator lacks is a fault only when a thread reaches it.
  static std::vector<Kernel> load(std::string_view ptx);

  [[nodiscard]] const std::string& symbol() const;
  [[nodiscard]] int static_shared_bytes() const;
  Outcome run(const Run& run) const;

 private:
  std::shared_ptr<const Program> program_;
};

}  // namespace kiln::emulator
