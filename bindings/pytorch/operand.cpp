#include "pytorch/operand.h"

namespace kiln::pytorch {
namespace {

constexpr std::uint64_t kVectorBytes = 16;

bool broadcasts(const conv::Tensor& tensor) {
  for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] == 0) return true;
  }
  return false;
}

// Whether the innermost axis of `format` that is longer than 1 has a stride of 1.
bool is_contiguous_along(const conv::Tensor& tensor, conv::Layout format) {
  if (format == conv::Layout::kChannelsLast && tensor.shape[1] > 1) return tensor.strides[1] == 1;
  for (std::size_t axis = tensor.shape.size() - 1; axis > 0; --axis) {
    if (tensor.shape[axis] > 1) return tensor.strides[axis] == 1;
  }
  return true;
}

}  // namespace

bool is_contiguous(const conv::Tensor& tensor) {
  std::int64_t step = 1;
  for (std::size_t axis = tensor.shape.size(); axis-- > 0; step *= tensor.shape[axis]) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != step) return false;
  }
  return true;
}

bool lie_alike(const conv::Tensor& a, const conv::Tensor& b) {
  if (a.type != b.type || a.shape != b.shape) return false;
  for (std::size_t axis = 0; axis < a.shape.size(); ++axis) {
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool looks_channels_last(const conv::Tensor& tensor) {
  const auto& [type, shape, strides] = tensor;
  if (shape.size() < 4 || shape.product() == 0 || strides[1] == 0) return false;
  std::int64_t reach = strides[1] * shape[1];
  for (std::size_t axis = shape.size() - 1; axis > 1; --axis) {
    if (strides[axis] < reach) return false;
    reach = strides[axis] * shape[axis];
  }
  // Where an image is one element either order fits, and PyTorch takes channels-first.
  return strides[0] >= reach && reach != strides[1];
}

Operand::Operand(const Tensor& source) : source_(source) {
  const std::optional<conv::Tensor> layout = source ? source.layout() : std::nullopt;
  if (!layout) return;
  has_layout_ = true;
  layout_ = *layout;
  address_ = source.address();
}

Operand::Operand(const conv::Tensor& layout)
    : source_(Tensor::none()), layout_(layout), has_layout_(true) {}

bool Operand::is_plain() const {
  return has_layout_ && size_of(layout_.type) > 1 && layout_.type != DataType::kI32;
}

DevicePtr Operand::address() {
  if (needs_copy_) {
    copy_ = Tensor::empty(layout_, source_.device());
    copy_.copy_from(source_);
    address_ = copy_.address();
    needs_copy_ = false;
  }
  return address_;
}

bool Operand::is_aligned() const { return address_.address() % kVectorBytes == 0; }

void Operand::pack(DataType type, conv::Layout format) {
  layout_ = conv::Tensor::packed(type, layout_.shape, format);
  needs_copy_ = true;
}

void Operand::use_as_activation(conv::Layout format, conv::Pass pass) {
  // The forward kernels for channels-last input write either format. Sequence models, which
  // transpose (batch, time, channels) into a 1-D layer, are thereby spared a copy.
  const bool suits =
      is_contiguous_along(layout_, format) ||
      (pass == conv::Pass::kForward && is_contiguous_along(layout_, conv::Layout::kChannelsLast));
  if (!suits || !is_aligned() || broadcasts(layout_)) pack(layout_.type, format);
}

void Operand::use_as_filter(DataType type) {
  if (type == layout_.type && is_aligned()) return;
  pack(type,
       looks_channels_last(layout_) ? conv::Layout::kChannelsLast : conv::Layout::kChannelsFirst);
}

void Operand::use_as_residual(conv::Layout format) {
  if (!is_aligned()) pack(layout_.type, format);
}

void Operand::use_like(const conv::Tensor& other) {
  needs_copy_ |= !lie_alike(layout_, other) || !is_aligned();
  layout_ = other;
}

bool Operand::use_as_vector() {
  if (is_contiguous(layout_)) return false;
  pack(layout_.type, conv::Layout::kChannelsFirst);
  return true;
}

}  // namespace kiln::pytorch
