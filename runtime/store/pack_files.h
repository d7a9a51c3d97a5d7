#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/digest.h"
#include "base/file.h"
#include "base/lazy.h"
#include "store/image.h"

namespace kiln {

inline constexpr std::uint64_t kMaxManifestBytes = 16 * kMiB;
inline constexpr std::uint64_t kMaxSourceBytes = 64 * kMiB;
inline constexpr std::uint64_t kMaxImageBytes = kGiB;

// `path` with forward slashes and no "." or "..". Absent if it is absolute or leaves its folder.
std::optional<std::string> confined_path(std::string_view path);

// A tree of files, in a folder or in memory. Paths are those that confined_path gives.
class PackFiles {
 public:
  // Links that lead out of `folder` are refused.
  explicit PackFiles(const std::filesystem::path& folder);
  explicit PackFiles(std::map<std::string, std::string> files) : memory_(std::move(files)) {}

  // Has read_text refuse a file whose text has another digest.
  void expect(const std::string& path, const Digest& digest) { expected_[path] = digest; }
  [[nodiscard]] const std::map<std::string, Digest>& expected() const { return expected_; }

  [[nodiscard]] bool has(const std::string& path) const;
  [[nodiscard]] std::string read(const std::string& path, std::uint64_t limit) const;
  [[nodiscard]] std::string read_text(const std::string& path) const;
  // The files under `folder`, at most `depth` folders down, relative to it and sorted. Hidden
  // folders, caches and other packs are left out.
  [[nodiscard]] std::vector<std::string> list(const std::string& folder, int depth) const;
  // Those of any depth that could be headers.
  [[nodiscard]] std::vector<std::string> text_files(const std::string& folder) const;

  [[nodiscard]] bool on_disk() const { return !root_.empty(); }
  // For messages.
  [[nodiscard]] std::string describe(const std::string& path) const;

 private:
  std::filesystem::path root_;
  std::map<std::string, std::string> memory_;
  std::map<std::string, Digest> expected_;
};

// An image that is read, checked and inspected at its first use.
class ImageFile {
 public:
  struct Content {
    std::shared_ptr<const std::string> bytes;  // PTX is made plain text
    ImageInfo info;
  };

  ImageFile(std::shared_ptr<const PackFiles> files, std::string path, std::optional<Digest> sha256)
      : files_(std::move(files)), path_(std::move(path)), sha256_(sha256) {}
  // Checks the bytes at once.
  ImageFile(std::string bytes, std::string name);

  [[nodiscard]] const Content& content() const;
  // These two read the file only if its stated digest, or its name's ending, doesn't tell.
  [[nodiscard]] Digest digest() const;
  [[nodiscard]] ImageFormat format() const;

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::string describe() const { return files_ ? files_->describe(path_) : path_; }

 private:
  [[nodiscard]] Content check(std::string bytes) const;

  std::shared_ptr<const PackFiles> files_;
  std::string path_;
  std::optional<Digest> sha256_;
  Lazy<Content> content_;
};

}  // namespace kiln
