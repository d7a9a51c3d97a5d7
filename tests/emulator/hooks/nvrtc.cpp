#include <dlfcn.h>
#include <nvrtc.h>

#include <filesystem>
#include <string>
#include <vector>

// An NVRTC for KILN_NVRTC that stops at PTX, and hands that over when asked for a cubin. It links
// the real one, where the loader finds every function that isn't defined here.
namespace {

template <class Function>
Function* real(Function* /*own*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

#pragma GCC visibility push(default)

// Kiln's cache knows a compiler by the library that holds this function, so it can't mix the two.
nvrtcResult nvrtcVersion(int* major, int* minor) {
  const nvrtcResult result = real(nvrtcVersion, __func__)(major, minor);
  // Kiln looks for this beside the library that it opened, and NVRTC doesn't find it in a wheel.
  const std::string builtins =
      "libnvrtc-builtins.so." + std::to_string(*major) + "." + std::to_string(*minor);
  dlopen(std::filesystem::path(KILN_REAL_NVRTC).replace_filename(builtins).c_str(), RTLD_NOW);
  return result;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char* const* options) {
  constexpr std::string_view kTarget = "--gpu-architecture=sm_";
  std::vector<const char*> changed(options, options + numOptions);
  std::string target;
  for (const char*& option : changed) {
    if (!std::string_view(option).starts_with(kTarget)) continue;
    target = std::string("--gpu-architecture=compute_") + (option + kTarget.size());
    option = target.c_str();
  }
  changed.push_back("-lineinfo");
  return real(nvrtcCompileProgram, __func__)(prog, numOptions + 1, changed.data());
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, std::size_t* cubinSizeRet) {
  const nvrtcResult result = nvrtcGetPTXSize(prog, cubinSizeRet);
  if (result == NVRTC_SUCCESS && *cubinSizeRet > 0) --*cubinSizeRet;  // the final NUL
  return result;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char* cubin) {
  std::size_t size = 0;
  nvrtcGetPTXSize(prog, &size);
  std::string ptx(size, '\0');
  const nvrtcResult result = nvrtcGetPTX(prog, ptx.data());
  if (size > 0) ptx.copy(cubin, size - 1);
  return result;
}

#pragma GCC visibility pop
