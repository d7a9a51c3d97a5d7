#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kiln/value.h"

namespace kiln {

using OperandId = std::int64_t;

// The device pointers of one call, by id, and its workspace. Up to 12 need no allocation.
class KILN_API Operands {
 public:
  // Setting an id twice is an error, and then nothing is set.
  Operands& set(OperandId id, DevicePtr pointer);
  Operands& set(std::span<const OperandId> ids, Pointers pointers);
  // From any map of ids to DevicePtr, T* or CUdeviceptr.
  template <class Map = std::map<OperandId, DevicePtr>>
    requires std::convertible_to<typename Map::mapped_type, DevicePtr>
  Operands& set(const Map& pointers) {
    Operands next = *this;
    for (const auto& [id, pointer] : pointers) next.set(id, DevicePtr(pointer));
    return *this = std::move(next);
  }
  Operands& workspace(DevicePtr pointer, std::size_t bytes);

  [[nodiscard]] std::optional<DevicePtr> find(OperandId id) const;
  // Throws an Error that names a missing id.
  [[nodiscard]] DevicePtr at(OperandId id) const;
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] DevicePtr workspace() const { return workspace_; }
  [[nodiscard]] std::size_t workspace_size() const { return workspace_size_; }
  [[nodiscard]] std::string describe() const;

 private:
  struct Entry {
    OperandId id = 0;
    DevicePtr pointer;
  };
  std::array<Entry, 12> first_{};
  std::vector<Entry> rest_;
  std::size_t size_ = 0;
  DevicePtr workspace_;
  std::size_t workspace_size_ = 0;
};

}  // namespace kiln
