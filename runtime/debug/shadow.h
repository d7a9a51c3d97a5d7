#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/number.h"
#include "debug/footprint.h"
#include "kiln/memory.h"

namespace kiln::debug {

// A region's stand-in on the device, between two guard bands, with its bytes on the host from
// before and after the launch. Addresses here are always those of the caller's memory.
class Shadow {
 public:
  enum class Poison : std::uint16_t { kFirst = 0x7FF5, kSecond = 0xFFFA };
  // Its low bytes are ordinary numbers in fp8.
  static bool poison_is_nan(DataType type) { return is_floating(type) && size_of(type) > 1; }

  // `salt` makes the guards differ from other regions', so that a copy between them shows.
  Shadow(const Launch& launch, std::span<const Footprint> footprints, Region region,
         std::size_t salt, Stream stream);

  [[nodiscard]] const Region& region() const { return region_; }
  [[nodiscard]] DevicePtr relocated(DevicePtr address) const {
    return base_ + static_cast<std::int64_t>(address.address() - region_.begin);
  }

  // Sends the caller's bytes, with poison in those that the kernel only writes.
  void upload(Poison poison);
  void download();
  // To the caller's buffer. The gaps of a strided one are not touched: they may be in use.
  void copy_back(const Footprint& print) const;

  [[nodiscard]] const std::uint8_t* before(std::uint64_t address) const {
    return &before_[index(address)];
  }
  [[nodiscard]] const std::uint8_t* after(std::uint64_t address) const {
    return &after_[index(address)];
  }
  // Whether these bytes were poisoned, and are unchanged.
  [[nodiscard]] bool still_poisoned(std::uint64_t address, std::size_t size) const;

  struct Stray {
    std::uint64_t address;
    bool in_input;
  };
  // The changed byte nearest the start of the region that no buffer allows to be written.
  [[nodiscard]] std::optional<Stray> stray_write() const;

 private:
  static constexpr std::size_t kGuard = 64 << 10;
  static constexpr std::uint8_t kRead = 1;
  static constexpr std::uint8_t kWritten = 2;

  [[nodiscard]] std::size_t index(std::uint64_t address) const {
    return kGuard + (address - region_.begin);
  }

  Region region_;
  Stream stream_;
  DeviceBuffer memory_;
  DevicePtr base_;
  std::vector<std::uint8_t> before_;
  std::vector<std::uint8_t> after_;
  std::vector<std::uint8_t> uses_;
};

}  // namespace kiln::debug
