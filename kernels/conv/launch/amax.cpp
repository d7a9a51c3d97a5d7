#include "conv/launch/amax.h"

namespace kiln::conv {

void clear_amax_first(const Request& request, Steps& steps) {
  if (!request.epilogue.amax) return;
  static constexpr std::string_view kName = "clear_amax";
  // A rewrite's parts have come through here already.
  std::erase_if(steps, [](const Step& step) { return step.kernel.name == kName; });
  Step step{.kernel = {std::string(kName),
                       "#include \"device/store/amax.cuh\"\n"
                       "namespace kiln::device { struct Layer; }\n"},
            .geometry = {.grid = {1}, .block = {1}, .dependent = true},
            .params = std::vector<std::byte>(sizeof(void*))};
  step.bind(*request.scales.amax, 0);
  steps.insert(steps.begin(), std::move(step));
}

}  // namespace kiln::conv
