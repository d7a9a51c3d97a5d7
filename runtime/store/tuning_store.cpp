#include "store/tuning_store.h"

#include <charconv>
#include <cmath>
#include <mutex>

#include "base/fail.h"
#include "base/process.h"
#include "base/text.h"

namespace kiln {
namespace {

CacheKey key_for(const std::string& device, std::string_view key) {
  return {.label = "a tuning record", .parts = {{"device", device}, {"tuned", std::string(key)}}};
}

std::optional<TuningRecord> find_on_disk(const DiskCache& cache, const std::string& device,
                                         std::string_view key) {
  const auto entry = cache.find(key_for(device, key).digest());
  if (!entry || entry->values.size() != 2) return std::nullopt;
  TuningRecord record{.device = device, .key = std::string(key), .choice = entry->values[0]};
  const std::string& time = entry->values[1];
  std::from_chars(time.data(), time.data() + time.size(), record.microseconds);
  return record;
}

}  // namespace

std::string tuning_device(const DeviceInfo& device) {
  return fmt::format("{}, sm_{}{}, {} SMs", device.name, device.arch.major, device.arch.minor,
                     device.sm_count);
}

std::optional<TuningRecord> TuningStore::find(const DeviceInfo& device, std::string_view key,
                                              const PackPath& packs, bool settle) {
  const std::pair id(tuning_device(device), std::string(key));
  {
    const std::lock_guard lock(table_mutex());
    if (const auto known = used_.find(id); known != used_.end()) return known->second;
  }
  const TuningRecord* packed = packs.find_tuning(id.first, key);
  if (packed == nullptr && settle) packed = packs.find_similar_tuning(id.first, key);
  const auto record = packed != nullptr ? *packed : find_on_disk(cache_, id.first, key);
  if (!record) return std::nullopt;
  const std::lock_guard lock(table_mutex());
  return used_.try_emplace(id, *record).first->second;
}

void TuningStore::store(const TuningRecord& record) {
  if (!std::isfinite(record.microseconds) || record.microseconds < 0 || !is_utf8(record.key) ||
      !is_utf8(record.choice)) {
    fail(ErrorCode::kInvalidArgument,
         "a tuning record needs UTF-8 text and a finite time, but {} has {} and {} us",
         quote(record.key), quote(record.choice), record.microseconds);
  }
  cache_.store({key_for(record.device, record.key),
                {record.choice, fmt::format("{}", record.microseconds)}});
  const std::lock_guard lock(table_mutex());
  used_[{record.device, record.key}] = record;
}

std::vector<TuningRecord> TuningStore::used() const {
  std::vector<TuningRecord> records;
  const std::lock_guard lock(table_mutex());
  records.reserve(used_.size());
  for (const auto& [id, record] : used_) records.push_back(record);
  return records;
}

}  // namespace kiln
