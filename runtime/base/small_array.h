#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <span>
#include <type_traits>

namespace kiln {

// Scratch space whose size is known at run time. Up to kInline elements need no allocation, and
// those not asked for cost nothing. Elements are default-initialised: plain numbers start unset.
template <class T, std::size_t kInline>
class SmallArray {
  static_assert(std::is_trivially_destructible_v<T>);

 public:
  explicit SmallArray(std::size_t size) : size_(size) {
    if (size > kInline) {
      heap_ = std::make_unique<T[]>(size);
      data_ = heap_.get();
    } else {
      data_ = reinterpret_cast<T*>(storage_.data());
      std::uninitialized_default_construct_n(data_, size);
    }
  }
  SmallArray(const SmallArray&) = delete;
  SmallArray& operator=(const SmallArray&) = delete;

  T& operator[](std::size_t index) { return data_[index]; }
  const T& operator[](std::size_t index) const { return data_[index]; }
  [[nodiscard]] T* data() { return data_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] std::span<const T> view() const { return {data_, size_}; }

 private:
  T* data_;
  std::size_t size_;
  std::unique_ptr<T[]> heap_;
  alignas(T) std::array<std::byte, kInline * sizeof(T)> storage_;
};

}  // namespace kiln
