// The library also poses as a profiler, when NVTX_INJECTION64_PATH names it.

#include "support/fake_driver.h"

namespace kiln::fake {
namespace {

std::vector<std::string> ranges;

}  // namespace

std::vector<std::string> profiler_ranges() { return ranges; }

}  // namespace kiln::fake

#if __has_include(<nvtx3/nvToolsExt.h>)
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

// NOLINTNEXTLINE(readability-identifier-naming): NVTX looks for this name
extern "C" [[gnu::visibility("default")]] int InitializeInjectionNvtx2(
    NvtxGetExportTableFunc_t get_table) {
  const auto* callbacks =
      static_cast<const NvtxExportTableCallbacks*>(get_table(NVTX_ETID_CALLBACKS));
  NvtxFunctionTable table = nullptr;
  unsigned size = 0;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &table, &size);
  const auto push = +[](const char* name) {
    kiln::fake::ranges.emplace_back(name);
    return 0;
  };
  const auto pop = +[] {
    kiln::fake::ranges.emplace_back("end");
    return 0;
  };
  *table[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(push);
  *table[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(pop);
  return 1;
}
#endif
