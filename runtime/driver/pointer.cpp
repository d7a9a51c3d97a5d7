#include "driver/pointer.h"

#include <sys/uio.h>
#include <unistd.h>

#include <array>
#include <cerrno>

namespace kiln::driver {

PointerInfo inspect_pointer(DevicePtr pointer) {
  unsigned memory_type = 0;
  CUdeviceptr on_device = 0;
  int ordinal = 0;
  CUdeviceptr begin = 0;
  std::size_t size = 0;
  std::array attributes = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                           CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                           CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
  std::array<void*, attributes.size()> values = {&memory_type, &on_device, &ordinal, &begin, &size};
  check(api().pointer_get_attributes(attributes.size(), attributes.data(), values.data(),
                                     pointer.address()),
        "inspect a pointer");
  return {.known = memory_type != 0,
          .reachable = memory_type != 0 && on_device == pointer.address(),
          .ordinal = ordinal,
          .begin = begin,
          .end = begin + size};
}

bool is_host_memory(DevicePtr pointer) {
  char byte = 0;
  const iovec local{&byte, 1};
  const iovec remote{reinterpret_cast<void*>(pointer.address()), 1};
  // Where a sandbox forbids the call, the pointer gets the benefit of the doubt.
  return process_vm_readv(getpid(), &local, 1, &remote, 1, 0) == 1 || errno != EFAULT;
}

}  // namespace kiln::driver
