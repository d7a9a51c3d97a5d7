#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace kiln::fuzz {

struct Target {
  // Returns whether the reader accepted the input. Anything but a kiln::Error that escapes, and any
  // broken promise of the reader's, is a finding.
  bool (*accepts)(std::string_view input);
  // Valid inputs to start from, read from the repository's root.
  std::vector<std::string> (*seeds)();
};

const std::map<std::string, Target>& targets();

}  // namespace kiln::fuzz
