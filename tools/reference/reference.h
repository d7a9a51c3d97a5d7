#pragma once

#include <cmath>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kiln/conv/problem.h"

// The convolutions on the CPU, in double precision. It shares no arithmetic with the kernels.
namespace kiln::conv {

// What a validated problem writes: y (that of `second`, if there is one), dx, dw or dbias.
Tensor output_of(const Problem& problem);
OperandId output_id(Pass pass);
// x, or dy in the data and bias gradients.
const Tensor& source_of(const Problem& problem);
inline bool is_8_bit(const Problem& problem) { return size_of(source_of(problem).type) == 1; }

// The index of element `position` of `shape`, counting with the last axis fastest.
Dims unravel(std::int64_t position, const Dims& shape);
std::int64_t offset_of(const Dims& index, const Dims& strides);

// The shape with one channel.
Dims pixels_of(Dims shape);

// The errors that some algorithms are allowed. By default, each output's is bounded by its terms.
struct Accuracy {
  // By the norms of its window and its filter, and never exact. This holds only for the
  // convolutions that `fft` could run.
  bool normwise = false;
  // The taps that meet one pixel of an upsampled x are added up, and rounded to the filter's type.
  bool folded_filter = false;
  bool operator==(const Accuracy&) const = default;
};

struct ReferenceInputs {
  // Host memory, with the problem's types and strides. The old output stands under the output's
  // id, and is needed only where beta reads it.
  std::map<OperandId, const void*> operands;
  Scalars scalars;
  Scalars second;
  // Every operand but the scales of Quantization holds integers of at most 8 bits, so that a result
  // may be due exactly.
  bool small_integers = false;
  Accuracy accuracy;

  // Throws if the operand is missing.
  [[nodiscard]] const void* need(OperandId id) const;
};

struct ReferenceValue {
  double value = 0;  // not yet rounded to the output's type
  // How far from `value` a correct kernel may be before it rounds. Zero where it must be exact.
  double error = 0;
  // The root of the summed squares of the sum's terms, scaled as the epilogue scales the sum.
  double norm = 0;

  // A second right result, where the sum may hold padding times a NaN or an infinity.
  struct Alternative {
    double value, error;
  };
  std::optional<Alternative> with_padding = std::nullopt;

  // For a later stage, which follows one value: an alternative leaves that value open.
  [[nodiscard]] ReferenceValue single() const {
    return {value, with_padding ? HUGE_VAL : error, norm};
  }
};

// Stands for a NaN or an infinity, where the order of a sum decides which.
inline constexpr ReferenceValue kNotFinite{.value = HUGE_VAL, .error = HUGE_VAL};

class ReferenceChannelNorm;
class ReferenceDerivative;

// The main output. See norms.h and gradients.h for the others.
class Reference {
 public:
  // The operands must outlive it. This computes the whole of a prologue's result, of a resampled
  // x, and of the tensor in between a pair. Activation::kExpression is refused, since only the GPU
  // can evaluate it.
  Reference(const Problem& problem, const ReferenceInputs& inputs);

  // Both use all cores. `all` is in the order of unravel(). With a channel norm in place, `at`
  // computes all the channels of each pixel that it is asked about.
  [[nodiscard]] std::vector<ReferenceValue> at(std::span<const Dims> indices) const;
  [[nodiscard]] std::vector<ReferenceValue> all() const;
  // Rounds every output into host memory with the strides of output_of(), which may be z.
  void write(void* output) const;
  // Quantization::amax of these outputs, or of all if none are given.
  [[nodiscard]] ReferenceValue amax(std::span<const Dims> indices = {}) const;

  struct Stage;

 private:
  [[nodiscard]] ReferenceValue finished(const Dims& index, const ReferenceValue& value) const;

  std::shared_ptr<std::vector<double>> raw_gradient_;  // doubles for their alignment only
  std::shared_ptr<const ReferenceDerivative> derivative_;
  std::shared_ptr<const Stage> stage_;
  std::shared_ptr<const ReferenceChannelNorm> norm_;  // only if it is in place
};

}  // namespace kiln::conv
