#pragma once

#include <array>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <string_view>

namespace kiln {

// A SHA-256 value.
struct Digest {
  std::array<unsigned char, 32> bytes{};

  static Digest of(std::string_view data);
  // From 64 hexadecimal digits.
  static std::optional<Digest> parse(std::string_view hex);
  [[nodiscard]] std::string hex() const;
  [[nodiscard]] std::string_view view() const {
    return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
  }
  auto operator<=>(const Digest&) const = default;
};

// Digests a sequence of fields. Each is framed, so ("ab", "c") and ("a", "bc") differ.
class Hasher {
 public:
  Hasher();
  Hasher& add(std::string_view field);
  Hasher& add(std::uint64_t number);
  Hasher& add(const Digest& digest) { return add(digest.view()); }
  [[nodiscard]] Digest finish() const;

 private:
  alignas(8) std::array<std::byte, 112> state_{};  // libcrypto's, kept out of this header
};

}  // namespace kiln

template <>
struct std::hash<kiln::Digest> {
  std::size_t operator()(const kiln::Digest& digest) const noexcept {
    std::size_t value = 0;
    std::memcpy(&value, digest.bytes.data(), sizeof value);
    return value;
  }
};
