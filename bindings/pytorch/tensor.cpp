#include "pytorch/tensor.h"

#include <fmt/format.h>

#include "pytorch/stock.h"

namespace kiln::pytorch {
namespace {

int dtype_of(DataType type) {
  switch (type) {
    case DataType::kF16: return abi().f16;
    case DataType::kBF16: return abi().bf16;
    case DataType::kF32: return abi().f32;
    case DataType::kF64: return abi().f64;
    case DataType::kE4M3: return abi().e4m3;
    case DataType::kE5M2: return abi().e5m2;
    case DataType::kI8: return abi().i8;
    case DataType::kI32: return abi().i32;
    default: return abi().u8;
  }
}

std::optional<DataType> type_of(int dtype) {
  using enum DataType;
  for (const DataType type : {kF16, kBF16, kF32, kF64, kE4M3, kE5M2, kI8, kI32}) {
    if (dtype_of(type) == dtype) return type;
  }
  return std::nullopt;
}

bool is_cuda(Device device) { return device.type == abi().cuda && abi().new_guard != nullptr; }

}  // namespace

Stream Device::stream() const {
  void* current = nullptr;
  if (is_cuda(*this)) check(abi().current_stream(index, &current), "find the current stream");
  return static_cast<Stream>(current);
}

DeviceGuard::DeviceGuard(Device device) {
  if (is_cuda(device)) check(abi().new_guard(device.index, &guard_), "set the current device");
}

DeviceGuard::~DeviceGuard() {
  if (guard_ != nullptr) abi().delete_guard(guard_);
}

Tensor::~Tensor() {
  if (handle_ != nullptr) abi().delete_tensor(handle_);
}

Tensor Tensor::empty(const conv::Tensor& layout, Device device) {
  return stock_empty(layout.shape, layout.strides, dtype_of(layout.type), device);
}

Tensor Tensor::workspace(std::size_t bytes, Device device) {
  try {
    return empty({DataType::kU8, {static_cast<std::int64_t>(bytes)}, {1}}, device);
  } catch (const std::exception&) {
    // In PyTorch's own words, which programs look for.
    throw Error(ErrorCode::kOutOfMemory,
                fmt::format("CUDA out of memory. Tried to allocate {} bytes of workspace", bytes));
  }
}

Tensor Tensor::undefined() {
  Handle made = nullptr;
  check(abi().new_undefined(&made), "make an undefined tensor");
  return Tensor(made);
}

const Tensor& Tensor::none() {
  static const Tensor kNone;
  return kNone;
}

IValue Tensor::release() {
  if (handle_ == nullptr) *this = undefined();
  return reinterpret_cast<IValue>(std::exchange(handle_, nullptr));
}

std::optional<conv::Tensor> Tensor::layout() const {
  const StableAbi& torch = abi();
  std::int64_t rank = 0;
  std::int64_t* sizes = nullptr;
  std::int64_t* strides = nullptr;
  int dtype = 0;
  check(torch.rank(handle_, &rank) | torch.sizes(handle_, &sizes) |
            torch.strides(handle_, &strides) | torch.dtype(handle_, &dtype),
        "describe a tensor");
  const std::optional<DataType> type = type_of(dtype);
  if (!type || std::cmp_greater(rank, Dims::kMaxRank)) return std::nullopt;
  conv::Tensor layout{*type};
  for (std::int64_t axis = 0; axis < rank; ++axis) {
    layout.shape.push_back(sizes[axis]);
    layout.strides.push_back(strides[axis]);
  }
  return layout;
}

Device Tensor::device() const {
  Device device;
  check(abi().device_type(handle_, &device.type) | abi().device_index(handle_, &device.index),
        "find a tensor's device");
  return device;
}

DevicePtr Tensor::address() const {
  const void* data = nullptr;
  check(abi().data(handle_, &data), "find a tensor's memory");
  return data;
}

void Tensor::copy_from(const Tensor& source) const {
  check(abi().copy(handle_, source.handle_, 0), "copy a tensor");
}

void Tensor::zero() const { check(abi().zero(handle_), "zero a tensor"); }

}  // namespace kiln::pytorch
