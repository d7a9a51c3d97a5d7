#include "base/digest.h"

// The EVP interface keeps global state that libcrypto frees at exit and locks around. These older
// functions have none, so they work in a forked child and in a global's destructor.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include <charconv>
#include <new>

namespace kiln {
namespace {

SHA256_CTX* context(std::array<std::byte, sizeof(SHA256_CTX)>& state) {
  return std::launder(reinterpret_cast<SHA256_CTX*>(state.data()));
}

}  // namespace

Digest Digest::of(std::string_view data) {
  SHA256_CTX state;
  Digest digest;
  SHA256_Init(&state);
  SHA256_Update(&state, data.data(), data.size());
  SHA256_Final(digest.bytes.data(), &state);
  return digest;
}

std::optional<Digest> Digest::parse(std::string_view hex) {
  Digest digest;
  if (hex.size() != 2 * digest.bytes.size()) return std::nullopt;
  for (std::size_t i = 0; i < digest.bytes.size(); ++i) {
    const char* first = &hex[2 * i];
    if (std::from_chars(first, first + 2, digest.bytes[i], 16).ptr != first + 2) return {};
  }
  return digest;
}

std::string Digest::hex() const {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  text.reserve(2 * bytes.size());
  for (const unsigned char byte : bytes) {
    text += kDigits[byte / 16];
    text += kDigits[byte % 16];
  }
  return text;
}

Hasher::Hasher() { SHA256_Init(new (state_.data()) SHA256_CTX); }

Hasher& Hasher::add(std::string_view field) {
  add(field.size());
  SHA256_Update(context(state_), field.data(), field.size());
  return *this;
}

Hasher& Hasher::add(std::uint64_t number) {
  SHA256_Update(context(state_), &number, sizeof number);
  return *this;
}

Digest Hasher::finish() const {
  auto state = state_;
  Digest digest;
  SHA256_Final(digest.bytes.data(), context(state));
  return digest;
}

}  // namespace kiln
