#pragma once

#include "pytorch/tensor.h"

namespace kiln::pytorch {

bool is_contiguous(const conv::Tensor& tensor);
// The stride of an axis of size 1 doesn't matter.
bool lie_alike(const conv::Tensor& a, const conv::Tensor& b);
// Tensor::suggest_memory_format(): whether the strides are in channels-last order, gaps allowed.
bool looks_channels_last(const conv::Tensor& tensor);

// A tensor as a plan will use it: where it lies, or for an input perhaps a packed copy. The copy is
// put off until something reads it, since the call may yet go to PyTorch.
class Operand {
 public:
  // `source` must outlive this.
  explicit Operand(const Tensor& source);
  // For planning alone.
  explicit Operand(const conv::Tensor& layout);

  // If not, Kiln has no such element type or rank, and the layout is empty.
  [[nodiscard]] bool has_layout() const { return has_layout_; }
  // Whether it is f16, bf16, f32 or f64. Only a layer that asks for 8 bits takes the other types.
  [[nodiscard]] bool is_plain() const;
  [[nodiscard]] const conv::Tensor& layout() const { return layout_; }
  [[nodiscard]] const Tensor& source() const { return source_; }
  [[nodiscard]] DevicePtr address();
  // The next read pays for the copy again, if there is one.
  void forget_copy() { needs_copy_ |= static_cast<bool>(copy_); }

  // These ask for a copy where the fast kernels couldn't read the source.
  void use_as_activation(conv::Layout format, conv::Pass pass);
  void use_as_filter(DataType type);
  void use_as_residual(conv::Layout format);
  // The same where the source doesn't lie as `other` does, whose type and shape it has.
  void use_like(const conv::Tensor& other);
  bool use_as_vector();  // says whether it asked

 private:
  [[nodiscard]] bool is_aligned() const;
  void pack(DataType type, conv::Layout format);

  const Tensor& source_;
  conv::Tensor layout_;
  DevicePtr address_;
  bool has_layout_ = false;
  bool needs_copy_ = false;
  Tensor copy_;
};

}  // namespace kiln::pytorch
