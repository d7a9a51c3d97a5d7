#include "emulator/profile.h"

#include <algorithm>
#include <numeric>

namespace kiln::emulator {
namespace {

constexpr u32 kBanks = 32;
constexpr u32 kSectorBytes = 32;
constexpr std::size_t kRows = 12;

// The different values of address / unit.
std::vector<u64> distinct(const Addresses& addresses, Mask mask, u32 unit) {
  std::vector<u64> values;
  values.reserve(kLanes);
  for_lanes(mask, [&](int lane) { values.push_back(addresses[lane] / unit); });
  std::ranges::sort(values);
  values.erase(std::ranges::unique(values).begin(), values.end());
  return values;
}

bool pairs_up(const Addresses& addresses, Mask mask, int distance) {
  bool same = true;
  for_lanes(mask, [&](int lane) {
    const int other = lane ^ distance;
    same &= (mask >> other & 1) == 0 || addresses[lane] == addresses[other];
  });
  return same;
}

// The rows that `weight` ranks highest, without those of no weight.
template <class Key, class Weight>
std::vector<std::pair<Key, Counters>> heaviest(const std::map<Key, Counters>& all, std::size_t most,
                                               Weight weight) {
  std::vector<std::pair<Key, Counters>> rows(all.begin(), all.end());
  std::erase_if(rows, [&](const auto& row) { return weight(row.second) == 0; });
  std::ranges::sort(rows, std::greater(), [&](const auto& row) { return weight(row.second); });
  rows.resize(std::min(rows.size(), most));
  return rows;
}

void add(Counters& to, const Counters& more) {
  to.runs += more.runs;
  to.wavefronts += more.wavefronts;
  to.ideal_wavefronts += more.ideal_wavefronts;
  to.sectors += more.sectors;
  to.global_bytes += more.global_bytes;
  to.bulk_bytes += more.bulk_bytes;
}

}  // namespace

void count_wavefronts(const Warp& warp, const Addresses& addresses, Mask mask, u32 size,
                      bool may_pair) {
  Counters& counters = warp.grid->counters[warp.pc];
  const u32 unit = std::max(size, 4U);
  const u32 columns = kBanks * 4 / unit;
  const bool paired = may_pair && (pairs_up(addresses, mask, 1) || pairs_up(addresses, mask, 2));
  const u32 together = std::min<u32>(paired ? 2 * columns : columns, kLanes);
  for (u32 first = 0; first < kLanes; first += together) {
    const Mask part = mask & kAllLanes >> (kLanes - together) << first;
    if (part == 0) continue;
    std::array<u32, kBanks> depth{};
    for (const u64 value : distinct(addresses, part, unit)) ++depth[value % columns];
    counters.wavefronts += std::ranges::max(depth);
    ++counters.ideal_wavefronts;
  }
}

void count_sectors(const Warp& warp, const Addresses& addresses, Mask mask, u32 size) {
  Counters& counters = warp.grid->counters[warp.pc];
  counters.sectors += distinct(addresses, mask, kSectorBytes).size();
  counters.global_bytes += distinct(addresses, mask, size).size() * size;
}

std::string describe_profile(const Grid& grid) {
  const Program& program = grid.program;
  Counters total;
  std::map<std::string_view, Counters> by_opcode;
  // The copies that unrolling makes of one source line share a row, under the first of them.
  std::map<std::string, u32> firsts;
  std::map<u32, Counters> by_line;
  for (u32 pc = 0; pc < program.code.size(); ++pc) {
    const Statement& statement = *program.code[pc].statement;
    Counters counters = grid.counters[pc];
    if (pc > 0 && program.code[pc - 1].statement == &statement) counters.runs = 0;
    add(total, counters);
    add(by_opcode[statement.opcode], counters);
    if (counters.wavefronts + counters.sectors == 0) continue;
    const std::string place = program.describe(pc);
    const std::string key = statement.origin < 0
                                ? place
                                : std::string(statement.opcode) + place.substr(place.rfind('`'));
    add(by_line[firsts.try_emplace(key, pc).first->second], counters);
  }

  const Geometry& geometry = grid.run.geometry;
  const auto volume = [](const Dim3& size) { return size.x * size.y * size.z; };
  std::string text = fmt::format(
      "{}\n{} blocks of {} threads: {} warp instructions, {} shared wavefronts ({} ideal), "
      "{} global sectors ({} bytes used), {} bytes of bulk copies\n{:>12}\n",
      program.symbol, volume(geometry.grid), volume(geometry.block), total.runs, total.wavefronts,
      total.ideal_wavefronts, total.sectors, total.global_bytes, total.bulk_bytes, "runs");
  for (const auto& [opcode, row] : heaviest(by_opcode, 2 * kRows, std::mem_fn(&Counters::runs))) {
    text += fmt::format("{:>12}  {}\n", row.runs, opcode);
  }
  text += fmt::format("{:>12}{:>12}\n", "wavefronts", "ideal");
  for (const auto& [pc, row] : heaviest(by_line, kRows, std::mem_fn(&Counters::wavefronts))) {
    text += fmt::format("{:>12}{:>12}  {}\n", row.wavefronts, row.ideal_wavefronts,
                        program.describe(pc));
  }
  text += fmt::format("{:>12}{:>12}\n", "sectors", "used");
  for (const auto& [pc, row] : heaviest(by_line, kRows, std::mem_fn(&Counters::sectors))) {
    text +=
        fmt::format("{:>12}{:>11}%  {}\n", row.sectors,
                    100 * row.global_bytes / (row.sectors * kSectorBytes), program.describe(pc));
  }
  return text;
}

}  // namespace kiln::emulator
