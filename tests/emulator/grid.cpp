#include <algorithm>
#include <numeric>
#include <random>

#include "emulator/machine.h"
#include "emulator/profile.h"

namespace kiln::emulator {
namespace {

using Triple = std::array<u32, 3>;

Triple triple(const Dim3& size) {
  return {static_cast<u32>(size.x), static_cast<u32>(size.y), static_cast<u32>(size.z)};
}
u64 volume(const Triple& size) { return u64{size[0]} * size[1] * size[2]; }

Triple unflatten(u64 index, const Triple& size) {
  return {static_cast<u32>(index % size[0]), static_cast<u32>(index / size[0] % size[1]),
          static_cast<u32>(index / size[0] / size[1])};
}

Triple grid_size(const Warp& warp) { return triple(warp.grid->run.geometry.grid); }
Triple block_size(const Warp& warp) { return triple(warp.grid->run.geometry.block); }
Triple cluster_size(const Warp& warp) { return triple(warp.grid->run.geometry.cluster); }

template <int kAxis>
Special special_on_axis(std::string_view name) {
  static const std::map<std::string_view, Special> table = {
      {"%tid",
       [](const Warp& w, int l) { return unflatten(w.index * kLanes + l, block_size(w))[kAxis]; }},
      {"%ntid", [](const Warp& w, int) { return block_size(w)[kAxis]; }},
      {"%ctaid", [](const Warp& w, int) { return w.block->index[kAxis]; }},
      {"%nctaid", [](const Warp& w, int) { return grid_size(w)[kAxis]; }},
      {"%cluster_ctaid",
       [](const Warp& w, int) { return w.block->index[kAxis] % cluster_size(w)[kAxis]; }},
      {"%cluster_nctaid", [](const Warp& w, int) { return cluster_size(w)[kAxis]; }},
      {"%clusterid",
       [](const Warp& w, int) { return w.block->index[kAxis] / cluster_size(w)[kAxis]; }},
      {"%nclusterid",
       [](const Warp& w, int) { return grid_size(w)[kAxis] / cluster_size(w)[kAxis]; }}};
  return table.contains(name) ? table.at(name) : nullptr;
}

// With setmaxnreg, ptxas gives a kernel all that its launch bounds allow.
int starting_registers(const Program& program, u64 threads) {
  const u64 bound = std::max({program.directive(".maxntid"), threads, u64{128}});
  const u64 blocks = std::max<u64>(program.directive(".minnctapersm"), 1);
  const u64 cap = program.directive(".maxnreg");
  return static_cast<int>(std::min(65536 / (bound * blocks) / 8 * 8, cap != 0 ? cap : 256));
}

std::string describe_deadlock(const Grid& grid, const std::vector<Warp*>& warps) {
  std::string text = "deadlock: every thread that is left is waiting\n  in " + grid.program.symbol;
  std::map<u32, std::vector<std::string>> waiting;
  for (const Warp* warp : warps) {
    for (const Path& path : warp->paths) {
      waiting[path.pc].push_back(
          fmt::format("{}, lanes {:#x}", warp->name(first_lane(path.mask)), path.mask));
    }
  }
  for (auto& [pc, names] : waiting) {
    text += fmt::format("\n  at {}\n    {} warps, among them {}", grid.program.describe(pc),
                        names.size(), std::ranges::min(names));
  }
  return text;
}

class Launcher {
 public:
  Launcher(const Program& program, const Run& run)
      : grid_{program, run, run.memory, std::string(program.param_bytes, '\0'),
              std::vector<Counters>(program.code.size())},
        cluster_size_(triple(run.geometry.cluster)),
        threads_(volume(triple(run.geometry.block))),
        warps_((threads_ + kLanes - 1) / kLanes),
        shadows_(volume(cluster_size_)),
        random_(run.options.seed) {
    const std::vector<Lanes>& globals = program.module->globals;
    grid_.memory.push_back({reinterpret_cast<u64>(globals.data()), globals.size() * sizeof(Lanes)});
    check_launch();
    for (std::size_t i = 0; i < run.params.size(); ++i) {
      const u64 offset = program.addresses.at(program.entry.params[i].name).second;
      grid_.params.replace(offset, run.params[i].size(), run.params[i]);
    }
    // One slot to spare, as conversions read two whatever their source's width.
    Lanes poison;
    poison.fill(~0U);
    std::vector<Lanes> file(program.slots + 1, poison);
    for (const auto& [value, slot] : program.constants) {
      file[slot].fill(static_cast<u32>(value));
      file[slot + 1].fill(static_cast<u32>(value >> 32));
    }
    registers_.assign(volume(cluster_size_) * warps_, file);
  }

  Outcome run() {
    Triple clusters = triple(grid_.run.geometry.grid);
    for (int axis = 0; axis < 3; ++axis) clusters[axis] /= cluster_size_[axis];
    std::vector<u64> order(volume(clusters));
    std::iota(order.begin(), order.end(), 0);
    shuffle(order);
    for (const u64 index : order) run_cluster(unflatten(index, clusters));
    const u64 begin = std::min(grid_.written_begin, grid_.written_end);
    return {grid_.released_early ? kEverywhere : Region{begin, grid_.written_end - begin},
            grid_.run.options.profile ? describe_profile(grid_) : ""};
  }

 private:
  void check_launch() const {
    const Program& program = grid_.program;
    const u64 most = program.directive(".maxntid");
    const u64 exact = program.directive(".reqntid");
    if ((most != 0 && threads_ > most) || (exact != 0 && threads_ != exact)) {
      throw Fault(fmt::format("{} was launched with {} threads, but its launch bounds say {}",
                              program.symbol, threads_, std::max(most, exact)));
    }
    const auto size = [](const std::string& bytes) { return bytes.size(); };
    if (!std::ranges::equal(grid_.run.params, program.entry.params, {}, size, &Variable::size)) {
      throw Fault(program.symbol + " was launched with parameters of the wrong sizes");
    }
  }

  // Unlike std::shuffle, the same with every standard library.
  template <class T>
  void shuffle(std::vector<T>& items) {
    for (std::size_t i = items.size(); i > 1; --i) std::swap(items[i - 1], items[random_() % i]);
  }

  void start_warp(Warp& warp, Block& block, int index) {
    const Program& program = grid_.program;
    const u64 lanes = std::min<u64>(threads_ - index * kLanes, kLanes);
    warp.grid = &grid_;
    warp.block = &block;
    warp.index = index;
    warp.registers = registers_[block.rank * warps_ + index].data();
    warp.local.assign(program.local_bytes * kLanes, kPoison);
    warp.live = kAllLanes >> (kLanes - lanes);
    warp.paths = {{warp.live}};
    warp.agent = block.cluster->add_agent();
    warp.clock.see(warp.agent, 1);
    if (!grid_.run.geometry.dependent) warp.clock.see(kPreviousGrid, 1);
    warp.register_limit = starting_registers(program, threads_);
    for (const auto& [special, slot] : program.specials) {
      for (int lane = 0; lane < kLanes; ++lane) warp[slot][lane] = special(warp, lane);
    }
  }

  void start_block(Cluster& cluster, const Triple& place, u32 rank) {
    Block& block = cluster.blocks[rank];
    block.cluster = &cluster;
    block.rank = rank;
    block.index = unflatten(rank, cluster_size_);
    for (int axis = 0; axis < 3; ++axis) block.index[axis] += place[axis] * cluster_size_[axis];
    // A vector load may end past an array's last element, and the GPU allocates in larger units.
    const u64 bytes = grid_.program.dynamic_shared_start + grid_.run.geometry.shared;
    block.shared.assign((bytes + kChunkBytes - 1) / kChunkBytes * kChunkBytes, kPoison);
    if (grid_.run.options.check_races) {
      block.shadow = &shadows_[rank];
      block.shadow->reset(block.shared.size());
    }
    block.warps.resize(warps_);
    for (u64 i = 0; i < warps_; ++i) start_warp(block.warps[i], block, static_cast<int>(i));
  }

  void run_cluster(const Triple& place) {
    Cluster cluster;
    cluster.blocks.resize(volume(cluster_size_));
    std::vector<Warp*> warps;
    for (u32 rank = 0; rank < cluster.blocks.size(); ++rank) {
      start_block(cluster, place, rank);
      for (Warp& warp : cluster.blocks[rank].warps) warps.push_back(&warp);
    }
    while (!warps.empty() || !cluster.in_flight.empty()) {
      shuffle(warps);
      bool progressed = false;
      for (Warp* warp : warps) progressed |= warp->run(32 << random_() % 10);
      std::erase_if(warps, [](const Warp* warp) { return warp->live == 0; });
      auto& copies = cluster.in_flight;
      if (!progressed && copies.empty()) throw Fault(describe_deadlock(grid_, warps));
      if (copies.empty() || (progressed && random_() % 4 != 0)) continue;
      std::swap(copies[random_() % copies.size()], copies.back());
      copies.back()();
      copies.pop_back();
    }
  }

  Grid grid_;
  Triple cluster_size_;
  u64 threads_;
  u64 warps_;
  // Kept from one cluster to the next, to save setting them up.
  std::vector<std::vector<Lanes>> registers_;
  std::vector<Shadow> shadows_;
  std::mt19937_64 random_;
};

}  // namespace

Special special_register(std::string_view name) {
  const std::string_view stem = name.substr(0, name.find('.'));
  if (name.ends_with(".x")) return special_on_axis<0>(stem);
  if (name.ends_with(".y")) return special_on_axis<1>(stem);
  if (name.ends_with(".z")) return special_on_axis<2>(stem);
  static const std::map<std::string_view, Special> table = {
      {"%laneid", [](const Warp&, int lane) -> u32 { return lane; }},
      {"%warpid", [](const Warp& w, int) -> u32 { return w.index; }},
      {"WARP_SZ", [](const Warp&, int) -> u32 { return kLanes; }},
      {"%lanemask_lt", [](const Warp&, int lane) { return (1U << lane) - 1; }},
      {"%cluster_ctarank", [](const Warp& w, int) { return w.block->rank; }},
      {"%cluster_nctarank", [](const Warp& w, int) -> u32 { return volume(cluster_size(w)); }},
      {"%dynamic_smem_size",
       [](const Warp& w, int) -> u32 { return w.grid->run.geometry.shared; }}};
  return table.contains(name) ? table.at(name) : nullptr;
}

Outcome Kernel::run(const Run& run) const { return Launcher(*program_, run).run(); }

}  // namespace kiln::emulator
