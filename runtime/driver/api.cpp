#include "driver/api.h"

#include <optional>

#include "base/fail.h"
#include "base/lazy.h"
#include "base/process.h"
#include "base/shared_library.h"
#include "kiln/device.h"

namespace kiln::driver {
namespace {

constexpr int kOldestVersion = 12040;

struct Library {
  std::optional<SharedLibrary> file;
  PFN_cuGetProcAddress_v12000 get_address = nullptr;
  Api api;
  std::string problem;  // why it can't be used; empty if it can

  [[nodiscard]] void* find(const char* symbol, int version) const {
    void* address = nullptr;
    const CUresult result =
        get_address(symbol, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
    return result == CUDA_SUCCESS ? address : nullptr;
  }
};

std::string bind(Library& library) {
  const SharedLibrary& file = *library.file;
  int& version = library.api.version;
  const auto get_version = file.symbol<PFN_cuDriverGetVersion_v2020>("cuDriverGetVersion");
  if (get_version == nullptr || get_version(&version) != CUDA_SUCCESS) {
    version = 0;
    return fmt::format("{} is not a working driver; it may be the toolkit's stub", file.path());
  }
  library.get_address = file.symbol<PFN_cuGetProcAddress_v12000>("cuGetProcAddress_v2");
  if (version < kOldestVersion || library.get_address == nullptr) {
    return fmt::format("{} supports CUDA {}.{}, but 12.4 or later is needed", file.path(),
                       version / 1000, version % 1000 / 10);
  }
#define KILN_BIND(member, symbol, since)                                                        \
  static_assert((since) <= kOldestVersion);                                                     \
  library.api.member = reinterpret_cast<PFN_##symbol##_v##since>(library.find(#symbol, since)); \
  if (library.api.member == nullptr) return file.path() + " has no " #symbol;
  KILN_DRIVER_FUNCTIONS(KILN_BIND)
#undef KILN_BIND
  return {};
}

const Library& library() {
  return immortal<Lazy<Library>>().get([] {
    Library opened;
    opened.file = SharedLibrary::open("libcuda.so.1", &opened.problem);
    // WSL2 mounts the driver here, and not every distribution tells its loader.
    if (!opened.file) opened.file = SharedLibrary::open("/usr/lib/wsl/lib/libcuda.so.1");
    if (opened.file) opened.problem = bind(opened);
    return opened;
  });
}

}  // namespace

constinit std::atomic<const Api*> detail::started{nullptr};

const Api& detail::start() {
  const Library& opened = library();
  if (!opened.problem.empty()) fail(ErrorCode::kNoDriver, "no CUDA driver: {}", opened.problem);
  if (const CUresult result = opened.api.init(0); result != CUDA_SUCCESS) {
    throw Error(ErrorCode::kNoDriver, "can't start the CUDA driver: " + describe(result), result);
  }
  started.store(&opened.api, std::memory_order_release);
  return opened.api;
}

void* find_function(const char* symbol, int version) {
  api();
  return library().find(symbol, version);
}

std::string describe(CUresult result) {
  const Api& functions = library().api;
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (functions.get_error_name(result, &name) != CUDA_SUCCESS ||
      functions.get_error_string(result, &meaning) != CUDA_SUCCESS) {
    return fmt::format("CUDA error {}", static_cast<int>(result));
  }
  return fmt::format("{} ({})", name, meaning);
}

void throw_error(CUresult result, std::string_view action) {
  // Past a successful cuInit, this is the only way to get that result.
  const std::string_view hint = result == CUDA_ERROR_NOT_INITIALIZED
                                    ? "; a process forked after CUDA started can't use it"
                                    : "";
  throw Error(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorCode::kOutOfMemory : ErrorCode::kDriver,
              fmt::format("can't {}: {}{}", action, describe(result), hint), result);
}

}  // namespace kiln::driver

std::optional<kiln::LibraryInfo> kiln::driver_info() {
  const driver::Library& opened = driver::library();
  const int version = opened.api.version;
  if (version == 0) return std::nullopt;
  return LibraryInfo{version / 1000, version % 1000 / 10, opened.file->path()};
}
