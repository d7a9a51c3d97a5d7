#pragma once

#include <cstdint>

#include "driver/api.h"
#include "kiln/types.h"

namespace kiln::driver {

// What the driver knows of an address, as seen from the current context.
struct PointerInfo {
  bool known = false;      // the driver allocated or registered it, and it is still mapped
  bool reachable = false;  // kernels of the current context can use it as it is
  int ordinal = 0;
  std::uint64_t begin = 0;  // its allocation, or the reserved range of virtual memory
  std::uint64_t end = 0;
};

PointerInfo inspect_pointer(DevicePtr pointer);

// Whether this process can read the byte at `pointer` as ordinary host memory.
bool is_host_memory(DevicePtr pointer);

}  // namespace kiln::driver
