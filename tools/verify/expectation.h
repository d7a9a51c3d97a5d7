#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "verify/host_data.h"

namespace kiln::tools {

struct Verdict {
  std::int64_t checked = 0;
  std::int64_t wrong = 0;
  bool exact = true;          // no output was allowed any error
  double relative_error = 0;  // the norm of the errors over the norm of the reference
  std::string first_wrong;    // its index and both values
  std::string damage;  // a write outside the output and the workspace, or too much error overall

  [[nodiscard]] bool ok() const { return wrong == 0 && damage.empty(); }
  [[nodiscard]] std::string describe() const;
};

using conv::Accuracy;

// What the reference says that a call gives.
class Expectation {
 public:
  static constexpr std::int64_t kSamples = 4096;

  // Computes every output if that takes at most `budget` multiply-adds, and else kSamples of them,
  // the corners and borders among them. `data` must outlive this object.
  explicit Expectation(const HostData& data, double budget = 2e8);

  // Elements that weren't sampled are still checked for NaN, which unwritten floats hold. The other
  // outputs must follow from the main one as it is in `actual`.
  [[nodiscard]] Verdict check(const Outputs& actual, Accuracy accuracy = {}) const;
  // The main output alone.
  [[nodiscard]] Verdict check(const HostTensor& actual, Accuracy accuracy = {}) const;

  // Whether a kernel that only writes zeros would pass.
  [[nodiscard]] bool all_zero() const;

 private:
  [[nodiscard]] std::vector<conv::ReferenceValue> values_of(const conv::Reference& reference) const;

  [[nodiscard]] Verdict check_amax(const HostTensor& output, const HostTensor& amax) const;

  const HostData* data_;
  conv::Reference reference_;
  bool sums_show_;             // neither TF32 nor a smooth activation adds errors of its own
  std::vector<Dims> samples_;  // empty when every output is computed
  std::vector<conv::ReferenceValue> values_;
  conv::ReferenceValue amax_;  // of those values
};

// `count` different indices in order, or all if there are no more: every corner, then as many
// with some axis at or next to an end as anywhere.
std::vector<Dims> sample_indices(const Dims& shape, std::int64_t count);

}  // namespace kiln::tools
