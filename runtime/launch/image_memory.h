#pragma once

#include <cstddef>
#include <future>
#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/digest.h"
#include "kiln/pack.h"

namespace kiln {

// What a manager has resolved: the images last used, a note of every other for export, and who is
// waiting for those in progress. Thread-safe.
class ImageMemory {
 public:
  static constexpr std::size_t kBudget = std::size_t{16} << 20;

  using Promise = std::shared_ptr<std::promise<CompiledKernel>>;

  struct Entry {
    KernelSpec spec;
    Arch arch;
    CompiledKernel code;              // its image is null once evicted
    std::optional<Digest> source;     // absent for an image of the kernel's own pack
    std::optional<Digest> stored_as;  // its key in the disk cache
  };

  explicit ImageMemory(std::size_t budget = kBudget) : budget_(budget) {}

  // Returns true if the caller is to resolve `key`, and then call finish or fail. Either way
  // `promise` is fulfilled in the end.
  bool claim(const Digest& key, const Promise& promise);
  void finish(const Digest& key, Entry entry);
  void fail(const Digest& key, const std::exception_ptr& error);

  [[nodiscard]] std::vector<Entry> entries() const;
  [[nodiscard]] std::uint64_t hits() const;

 private:
  struct Slot {
    Entry entry;
    std::optional<std::list<Digest>::iterator> position;  // in evictable_
  };
  void evict();

  std::size_t budget_;
  std::size_t bytes_ = 0;
  std::uint64_t hits_ = 0;
  std::unordered_map<Digest, Slot> slots_;
  std::list<Digest> evictable_;  // most recently used first
  std::unordered_map<Digest, std::vector<Promise>> waiting_;
};

}  // namespace kiln
