#include "cli/bench.h"

namespace kiln::cli {
namespace {

int tune(const BenchArguments& arguments) {
  if (KernelManager().options().cache_dir == "off") {
    throw Error(
        ErrorCode::kInvalidArgument,
        "the disk cache is off, so the winners would be lost; set KILN_CACHE_DIR to a folder");
  }
  return bench(arguments);
}

}  // namespace

void add_tune(Command root) {
  Command command =
      root.subcommand("tune", "Find and record the fastest kernels for a workload table");
  BenchArguments& arguments = command.runs(tune);
  arguments.tune = arguments.record = true;
  arguments.declare(command);
}

}  // namespace kiln::cli
