#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kiln/tuning.h"
#include "store/disk_cache.h"
#include "store/pack_path.h"

namespace kiln {

// The tuning records that a manager has made or used. Thread-safe.
class TuningStore {
 public:
  explicit TuningStore(const DiskCache& cache) : cache_(cache) {}

  // With `settle`, a pack's record for a card of the same architecture and size will do: where
  // nothing may be compiled, the kernels of that choice may be the only ones there.
  std::optional<TuningRecord> find(const DeviceInfo& device, std::string_view key,
                                   const PackPath& packs, bool settle);
  void store(const TuningRecord& record);

  // In order of device and key.
  [[nodiscard]] std::vector<TuningRecord> used() const;

 private:
  const DiskCache& cache_;
  std::map<std::pair<std::string, std::string>, TuningRecord> used_;
};

}  // namespace kiln
