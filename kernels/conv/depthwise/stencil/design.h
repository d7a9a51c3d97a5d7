#pragma once

#include <optional>

#include "conv/cost/model.h"
#include "conv/depthwise/stencil/config.h"
#include "conv/depthwise/tiles.h"

// Works out a kernel and its cost from the few things that are searched for.
namespace kiln::conv::depthwise {

using device::depthwise::Config;

// What one pass of a thread over the unrolled taps takes.
struct RunCost {
  int fmas = 0;
  int reads = 0;  // of the source
  int instructions = 0;
  int registers = 0;
};

// The fields of a Config that the request alone decides, for a given section and run.
Config start_config(const Request& request, const Index& section, const Index& run, bool by_row);
RunCost run_cost(const Request& request, const Config& config);

// Counting bank conflicts is slow, so the search leaves it to the last.
enum class Banks { kIgnored, kCounted, kPadded };

struct Sketch {
  Index section;
  Index run;
  bool by_row = false;
  Index tile;
  int most_threads = 128;
  int stages = 1;
  bool persistent = true;
  Banks banks = Banks::kIgnored;
};

struct Design {
  Config config;
  Schedule schedule;
  Cost cost;
};

// Nothing if it doesn't fit the device.
std::optional<Design> design(const Request& request, const Sketch& sketch, const RunCost& cost);

}  // namespace kiln::conv::depthwise
