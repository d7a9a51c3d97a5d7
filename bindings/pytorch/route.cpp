#include "pytorch/route.h"

#include "pytorch/kernels.h"
#include "pytorch/stock.h"

namespace kiln::pytorch {
namespace {

// The release whose layout of the boxed stack these kernels expect.
constexpr std::uint64_t kAbiVersion = std::uint64_t{2} << 56 | std::uint64_t{10} << 48;

// Python's global lock guards both. The host is set before any kernel can run, and never freed.
const Host* attached = nullptr;
Handle aten_library = nullptr;

Handle implement(const char* space, const char* key,
                 std::initializer_list<std::pair<const char*, BoxedKernel>> kernels) {
  Handle library = nullptr;
  check(abi().new_library(space, key, __FILE__, __LINE__, &library), "open a library of operators");
  for (const auto& [name, kernel] : kernels)
    check(abi().implement(library, name, kernel, kAbiVersion), "register a kernel");
  return library;
}

}  // namespace

void attach(Host host) {
  if (attached != nullptr) throw Error(ErrorCode::kInvalidArgument, "kiln.torch is loaded already");
  find_stock_kernels();
  attached = new Host(std::move(host));
  // CPU tensors come here too, for a message that says what is wrong.
  for (const char* key : {"CUDA", "CPU"}) {
    implement("kiln", key,
              {{"convolution", kiln_convolution},
               {"convolution_pair", kiln_convolution_pair},
               {"quantized_convolution", kiln_quantized_convolution},
               {"quantized_convolution_amax", kiln_quantized_convolution_amax},
               {"fused_convolution_out", kiln_fused_convolution_out}});
  }
}

const Host& host() { return *attached; }

int served_type() { return host().emulated ? abi().cpu : abi().cuda; }

void replace_aten_kernels() {
  if (aten_library != nullptr) return;
  aten_library = implement(
      "aten", host().emulated ? "CPU" : "CUDA",
      {{"_convolution", aten_convolution}, {"convolution_backward", aten_convolution_backward}});
}

void restore_aten_kernels() {
  if (aten_library == nullptr) return;
  check(abi().delete_library(std::exchange(aten_library, nullptr)), "remove Kiln's kernels");
}

}  // namespace kiln::pytorch
