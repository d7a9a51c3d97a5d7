#pragma once

#include <gmock/gmock.h>

#include <array>
#include <cstdint>
#include <span>
#include <string>

#include "emulator/emulator.h"

namespace kiln::emulator::testing {

// Runs a few lines of PTX as a kernel, in which these registers are ready:
//   %memory, %smem      the starts of `memory` and of 32 KB of shared memory
//   %mine, %my_smem     the thread's own 16 bytes of each
//   %thread, %warp      their indices
//   %first              true in thread 0
// along with %r0 to %r19, %d0 to %d3, %h0 to %h3, %p and %q to work in.
struct Rig {
  static constexpr int kWords = 8192;

  Outcome run(const std::string& body) {
    const auto address = reinterpret_cast<std::uint64_t>(memory.data());
    launch.params = {std::string(reinterpret_cast<const char*>(&address), sizeof address)};
    launch.memory = {{address, sizeof memory}};
    return Kernel::load(std::string(kStart) + body + "\n}").at(0).run(launch);
  }

  // Empty if there is none.
  std::string fault(const std::string& body) {
    try {
      run(body);
      return {};
    } catch (const Fault& fault) {
      return fault.what();
    }
  }

  // The body's first line is line 11.
  static constexpr const char* kStart = R"(.version 8.4
    .extern .shared .align 1024 .b8 dynamic[];
    .entry sample(.param .u64 pointer) .maxntid 256 .minnctapersm 2 {
    .reg .b32 %r<20>, %thread, %warp, %smem, %my_smem; .reg .b64 %d<4>, %memory, %mine;
    .reg .b16 %h<4>; .reg .pred %p, %q, %first;
    ld.param.u64 %memory, [pointer]; mov.u32 %smem, dynamic;
    mov.u32 %thread, %tid.x; shr.u32 %warp, %thread, 5; setp.eq.u32 %first, %thread, 0;
    mad.wide.u32 %mine, %thread, 16, %memory;
    mad.lo.u32 %my_smem, %thread, 16, %smem;

  )";

  Run launch{.geometry = {.block = {32}, .shared = 4 * kWords}};
  alignas(128) std::array<std::uint32_t, kWords> memory{};
};

}  // namespace kiln::emulator::testing
