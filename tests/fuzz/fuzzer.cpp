// libFuzzer's entry points. The program's name, fuzz_NAME, chooses the target.
#include <cstdint>
#include <filesystem>

#include "base/file.h"
#include "fuzz/targets.h"

namespace {

const kiln::fuzz::Target* target = nullptr;

}  // namespace

// A corpus folder that is empty gets the seeds.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  namespace fs = std::filesystem;
  const std::string program = fs::path((*argv)[0]).filename();
  target = &kiln::fuzz::targets().at(program.substr(program.find('_') + 1));
  const fs::path corpus = (*argv)[*argc - 1];
  if (!fs::is_directory(corpus) || !fs::is_empty(corpus)) return 0;
  int count = 0;
  for (const std::string& seed : target->seeds()) {
    kiln::write_file(corpus / std::to_string(count++), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  target->accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}
