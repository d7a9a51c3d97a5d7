#pragma once

#include <gtest/gtest.h>

#include "formats/table.h"
#include "verify/device_data.h"

namespace kiln::conv {

using tools::DeviceData;
using tools::Expectation;
using tools::Fill;
using tools::HostData;
using tools::HostTensor;

inline constexpr std::size_t kWorkspace = 64 << 20;

// Few tiles and long sums, so that a split reduction and its workspace are among the choices.
inline Problem layer(std::string_view pass, std::string_view input = "14x11") {
  const std::string table = "n,c,k,input,filter,pad,passes\n2,256,128," + std::string(input) +
                            ",3x3,1," + std::string(pass);
  return tools::parse_table(table, "test").at(0).problem;
}

// A call's data on the host and on the GPU, with a stream of its own.
struct Rig {
  explicit Rig(const tools::Call& call, Fill fill = Fill::kIntegers, std::uint64_t seed = 1)
      : host(HostData::generate(call, fill, seed)),
        expectation(host),
        device(host, {.workspace = kWorkspace}, memory, stream) {
    device.reset(kWorkspace);
  }
  void execute(const Plan& plan) const {
    plan.execute(device.operands(kWorkspace), stream, device.execute_options());
  }
  [[nodiscard]] ::testing::AssertionResult is_right() const {
    const tools::Verdict verdict = device.check(expectation, kWorkspace);
    return ::testing::AssertionResult(verdict.ok() && !expectation.all_zero())
           << verdict.describe();
  }

  OwnedStream stream;
  DeviceBuffer memory;
  HostData host;
  Expectation expectation;
  DeviceData device;
};

}  // namespace kiln::conv
