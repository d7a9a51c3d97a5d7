#pragma once

#include "emulator/machine.h"

// Counts what a kernel would cost on a GPU, by a model: no cache and no time comes into it.
namespace kiln::emulator {

using Addresses = std::array<u64, kLanes>;

// Trips through the 32 banks. A load whose neighbouring lanes share addresses `may_pair` them.
void count_wavefronts(const Warp& warp, const Addresses& addresses, Mask mask, u32 size,
                      bool may_pair);
// The 32-byte sectors that one instruction asks for, and the different bytes that it uses.
void count_sectors(const Warp& warp, const Addresses& addresses, Mask mask, u32 size);

std::string describe_profile(const Grid& grid);

}  // namespace kiln::emulator
