#pragma once

#include <optional>
#include <utility>

#include "kiln/conv/problem.h"
#include "pytorch/libtorch.h"

namespace kiln::pytorch {

struct Device {
  int type = 0;
  int index = 0;
  bool operator==(const Device&) const = default;

  // PyTorch's current one.
  [[nodiscard]] Stream stream() const;
};

// Makes a CUDA device PyTorch's current one, for its lifetime.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard();

 private:
  Handle guard_ = nullptr;
};

// A reference to one of PyTorch's tensors, or none.
class Tensor {
 public:
  Tensor() = default;
  explicit Tensor(Handle owned) : handle_(owned) {}
  Tensor(Tensor&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  Tensor& operator=(Tensor&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Tensor();

  // From the caching allocator, whose exceptions pass through.
  static Tensor empty(const conv::Tensor& layout, Device device);
  // Throws kOutOfMemory instead, since another kernel may do with less.
  static Tensor workspace(std::size_t bytes, Device device);
  // What PyTorch passes for a result that wasn't asked for.
  static Tensor undefined();
  static const Tensor& none();

  explicit operator bool() const { return handle_ != nullptr; }
  [[nodiscard]] Handle handle() const { return handle_; }
  // As a result of a boxed call.
  [[nodiscard]] IValue release();

  // Empty for an element type or a rank that no convolution of Kiln's has.
  [[nodiscard]] std::optional<conv::Tensor> layout() const;
  [[nodiscard]] Device device() const;
  [[nodiscard]] DevicePtr address() const;

  void copy_from(const Tensor& source) const;
  void zero() const;

 private:
  Handle handle_ = nullptr;
};

}  // namespace kiln::pytorch
