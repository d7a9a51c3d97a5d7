#include "launch/image_memory.h"

#include <mutex>
#include <utility>

#include "base/process.h"
#include "base/thread_pool.h"

namespace kiln {
namespace {

std::size_t cost(const CompiledKernel& code) {
  constexpr std::size_t kOverhead = 1024;
  return code.image->size() + code.log.size() + kOverhead;
}

}  // namespace

bool ImageMemory::claim(const Digest& key, const Promise& promise) {
  const bool owners_are_gone = Activity::interrupted_by_fork();
  std::unique_lock lock(table_mutex());
  const auto slot = slots_.find(key);
  if (slot == slots_.end() || !slot->second.entry.code.image) {
    std::vector<Promise>& waiting = waiting_[key];
    waiting.push_back(promise);
    return waiting.size() == 1 || owners_are_gone;
  }
  if (const auto& position = slot->second.position) {
    evictable_.splice(evictable_.begin(), evictable_, *position);
  }
  ++hits_;
  CompiledKernel code = slot->second.entry.code;
  lock.unlock();
  promise->set_value(std::move(code));
  return false;
}

void ImageMemory::finish(const Digest& key, Entry entry) {
  const CompiledKernel code = entry.code;
  // An image that exists nowhere else stays, or export couldn't write it.
  const bool evictable = entry.stored_as || code.origin == CompiledKernel::Origin::kPack;
  std::unique_lock lock(table_mutex());
  if (Slot& slot = slots_[key]; !slot.entry.code.image) {
    slot.entry = std::move(entry);
    if (evictable) {
      slot.position = evictable_.insert(evictable_.begin(), key);
      bytes_ += cost(code);
      evict();
    }
  }
  const auto waiting = waiting_.extract(key);
  if (waiting.empty()) return;
  hits_ += waiting.mapped().size() - 1;
  lock.unlock();
  for (const Promise& promise : waiting.mapped()) promise->set_value(code);
}

void ImageMemory::fail(const Digest& key, const std::exception_ptr& error) {
  std::unique_lock lock(table_mutex());
  const auto waiting = waiting_.extract(key);
  lock.unlock();
  if (waiting.empty()) return;
  for (const Promise& promise : waiting.mapped()) promise->set_exception(error);
}

void ImageMemory::evict() {
  for (; bytes_ > budget_ && evictable_.size() > 1; evictable_.pop_back()) {
    const auto slot = slots_.find(evictable_.back());
    auto& [entry, position] = slot->second;
    bytes_ -= cost(entry.code);
    if (entry.source) {
      std::exchange(entry.code, {});
      position.reset();
    } else {
      slots_.erase(slot);  // its own pack carries it
    }
  }
}

std::vector<ImageMemory::Entry> ImageMemory::entries() const {
  std::vector<Entry> all;
  const std::lock_guard lock(table_mutex());
  all.reserve(slots_.size());
  for (const auto& [key, slot] : slots_) all.push_back(slot.entry);
  return all;
}

std::uint64_t ImageMemory::hits() const {
  const std::lock_guard lock(table_mutex());
  return hits_;
}

}  // namespace kiln
