#pragma once

#include "cli/selection.h"
#include "kiln/conv/algorithms.h"
#include "kiln/memory.h"

namespace kiln::cli {

// `kiln tune` is `kiln bench --tune` that records its winners.
struct BenchArguments {
  Selection selection;
  PlanArguments plan;
  bool tune = false;
  bool record = false;
  int candidates = static_cast<int>(conv::FindOptions{}.max_candidates);
  TimingOptions timing;
  int timeout = 120;
  bool in_process = false;
  bool json = false;
  std::string save;

  // The options of both commands.
  void declare(Command& command);
};

int bench(const BenchArguments& arguments);

}  // namespace kiln::cli
