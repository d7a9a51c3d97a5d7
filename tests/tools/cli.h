#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <cstdlib>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "verify/host_tensor.h"

namespace kiln::tools {

namespace fs = std::filesystem;
using Json = nlohmann::json;
using Shape = std::vector<std::int64_t>;
using Values = std::vector<double>;

struct Result {
  int status = 0;
  std::string out;
  std::string err;

  [[nodiscard]] testing::AssertionResult is(int expected, std::string_view words = {}) const {
    return testing::AssertionResult(status == expected &&
                                    (out + err).find(words) != std::string::npos)
           << "status " << status << "\n"
           << out << err;
  }
};

// Runs the program in a scratch folder, with no GPU or on the fake driver, whose kernels do
// nothing.
class Cli : public testing::Test {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "kiln cli \xc3\xa9 XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    folder = pattern;
    write_file(folder / "t.csv",
               "suite,name,n,c,k,input,filter,pad,passes\n"
               "one,a,2,64,64,9x7,3,1,fwd_bias_relu+bgrad\n"
               "two,b,1,3,5,8,3,0,fwd\n");
  }
  void TearDown() override { fs::remove_all(folder); }

  [[nodiscard]] Result kiln(const std::string& arguments,
                            const std::string& environment = "") const {
    const std::string command = fmt::format(
        "cd '{}' && CUDA_VISIBLE_DEVICES= KILN_CACHE_DIR=$PWD/cache && export CUDA_VISIBLE_DEVICES "
        "KILN_CACHE_DIR && {} '{}/kiln' {} >out 2>err",
        folder.string(), environment, bin.string(), arguments);
    const int status = std::system(command.c_str());  // NOLINT(bugprone-command-processor)
    return {WEXITSTATUS(status), read_file(folder / "out", kMiB), read_file(folder / "err", kMiB)};
  }

  void save(const std::string& name, const Shape& shape, const std::vector<float>& values) const {
    write_npy(folder / name,
              {DataType::kF32, shape,
               std::string(reinterpret_cast<const char*>(values.data()), values.size() * 4)});
  }

  // The shape and values that the reference gives.
  [[nodiscard]] std::pair<Shape, Values> conv(const std::string& arguments) const {
    EXPECT_TRUE(kiln("conv --device cpu --output result.npy " + arguments).is(0));
    return take("result.npy");
  }

  [[nodiscard]] std::pair<Shape, Values> take(const std::string& name) const {
    const Array array = read_npy(folder / name);
    fs::remove(folder / name);
    Values values(array.size());
    for (std::size_t i = 0; i < values.size(); ++i)
      values[i] = value_at(array, static_cast<std::int64_t>(i));
    return {array.shape, values};
  }

  fs::path folder;
  fs::path bin = fs::canonical("/proc/self/exe").parent_path();
  std::string fake = fmt::format("LD_LIBRARY_PATH='{}/../tests/support'", bin.string());
};

}  // namespace kiln::tools
