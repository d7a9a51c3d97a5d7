#include "cli/command.h"

namespace kiln::cli {
namespace {

void declare(Command root) {
  add_info(root);
  add_conv(root);
  add_bench(root);
  add_tune(root);
  add_precompile(root);
  add_replay(root);
  add_pack(root);
  add_run(root);
  add_cache(root);
}

}  // namespace
}  // namespace kiln::cli

int main(int argc, char** argv) { return kiln::cli::Command::main(argc, argv, kiln::cli::declare); }
