#include <cstring>

#include "emulator/decoder.h"
#include "emulator/mbarrier.h"
#include "emulator/profile.h"
#include "emulator/tensor_copy.h"

// cp.async and cp.async.bulk. A copy reads its source as it is issued, and lands as late as it may.
namespace kiln::emulator {
namespace {

using GroupsOf = std::array<Copies, kLanes> Warp::*;

bool decode_groups(Decoder& d, GroupsOf groups) {
  const int mode = d.take_one({"commit_group", "wait_group", "wait_all"});
  if (mode < 0) return false;
  d.take("read");
  d.emit([=, pending = mode == 1 ? d.immediate(0) : 0](Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) {
      Copies& copies = (warp.*groups)[lane];
      if (mode != 1) copies.commit();
      if (mode == 0) return;
      copies.wait(pending, warp.clock);
      copies.deliver_through(copies.finished);
    });
  });
  return true;
}

void decode_copy_arrival(Decoder& d) {
  Decoder::require(d.take("arrive"));
  d.take_space();
  d.emit(
      [counted = d.take("noinc"), address = d.address(0, Space::kShared)](Warp& warp, Mask mask) {
        std::vector<std::tuple<int, Mbarrier*, u32>> arrivals;
        for_lanes(mask, [&](int lane) {
          Mbarrier& barrier = find_mbarrier(warp, lane, address_of(warp, address, lane));
          if (!counted) ++barrier.pending;
          arrivals.emplace_back(lane, &barrier, warp.copies[lane].issued);
        });
        warp.block->cluster->in_flight.emplace_back([&warp, arrivals, pc = warp.pc] {
          warp.pc = pc;
          for (const auto& [lane, barrier, issued] : arrivals) {
            Copies& copies = warp.copies[lane];
            copies.deliver_through(issued);
            if (copies.agent) barrier->gathering.see(*copies.agent, issued);
            arrive(*barrier, 1, warp, lane);
          }
        });
      });
}

void decode_small_copy(Decoder& d) {
  const std::size_t operands = d.operands() - (d.take("L2::cache_hint") ? 1 : 0);
  d.ignore_hints();
  Decoder::require(d.take_space() == Space::kShared && d.take("global"));
  const auto size = static_cast<u32>(d.immediate(2));
  Decoder::require(size == 4 || size == 8 || size == 16);
  const bool skips = operands > 3 && d.is_predicate(d.operand(3));
  d.emit([=, to = d.address(0, Space::kShared), from = d.address(1, Space::kGlobal),
          amount = d.source(operands > 3 ? 3 : 2)](Warp& warp, Mask mask) {
    Addresses targets, sources;
    Mask reading = 0;
    for_lanes(mask, [&](int lane) {
      const u32 read = skips ? (~warp[amount][lane] & 1) * size : warp[amount][lane];
      if (read > size) warp.fail(lane, fmt::format("reads {} bytes, to write {}", read, size));
      targets[lane] = address_of(warp, to, lane);
      sources[lane] = address_of(warp, from, lane);
      const SharedPlace place = find_shared(warp, lane, targets[lane], size, size);
      const Touch touch = warp.touch_async(Use::kWrite, warp.copies[lane], false);
      Delivery delivery{place.pointer(), size, touch.time};
      if (read != 0) {
        std::memcpy(&delivery.data, find_global(warp, lane, Use::kRead, sources[lane], read, size),
                    read);
        reading |= 1U << lane;
      }
      record(warp, lane, place, size, touch, &delivery.data);
      std::memset(place.pointer(), kPoison, size);
      warp.copies[lane].deliveries.push_back(delivery);
    });
    if (!warp.grid->run.options.profile) return;
    count_wavefronts(warp, targets, mask, size, false);
    count_sectors(warp, sources, reading, size);
  });
}

// The chunks of a bulk copy, given its shared address.
using Plan = std::function<std::vector<Link>(Warp&, int lane, u32 shared)>;

Plan plan_linear(Decoder& d, std::size_t operand) {
  return
      [use = operand == 0 ? Use::kWrite : Use::kRead, global = d.address(operand, Space::kGlobal),
       amount = d.source(2)](Warp& warp, int lane, u32 shared) {
        const u32 size = warp[amount][lane];
        if (size % kChunkBytes != 0) warp.fail(lane, fmt::format("{} is no multiple of 16", size));
        u8* start = find_global(warp, lane, use, address_of(warp, global, lane), size, kChunkBytes);
        std::vector<Link> links;
        for (u32 at = 0; at < size; at += kChunkBytes) {
          links.push_back({shared + at, kChunkBytes, start + at});
        }
        return links;
      };
}

Plan plan_tensor(Decoder& d, std::size_t operand, bool im2col, std::vector<Slot> offsets) {
  const int rank = d.take_one({"1d", "2d", "3d", "4d", "5d"}) + 1;
  const Address map = d.address(operand, Space::kGeneric);
  const std::vector<Slot> coordinates = d.sources(d.operand(operand).items.back());
  Decoder::require(std::ssize(coordinates) == rank);
  return [=, offsets = std::move(offsets)](Warp& warp, int lane, u32 shared) {
    TensorCopy copy{.shared = shared, .rank = rank, .im2col = im2col, .stores = operand == 0};
    std::memcpy(&copy.map,
                find(warp, lane, Use::kRead, map.space, address_of(warp, map, lane), 128, 64),
                sizeof copy.map);
    for (int i = 0; i < rank; ++i) copy.start[i] = static_cast<i32>(warp[coordinates[i]][lane]);
    for (std::size_t i = 0; i < offsets.size(); ++i) {
      copy.offsets.at(i) = static_cast<u16>(warp[offsets[i]][lane]);
    }
    return links_of(copy, warp, lane);
  };
}

void count_bytes(const Warp& warp, const std::vector<Link>& links) {
  for (const Link& link : links) warp.grid->counters[warp.pc].bulk_bytes += link.size;
}

void decode_bulk_load(Decoder& d, bool tensor) {
  const bool im2col = d.take_one({"tile", "im2col"}) == 1;
  const Plan plan =
      tensor ? plan_tensor(d, 1, im2col, im2col ? d.sources(d.operand(3)) : std::vector<Slot>())
             : plan_linear(d, 1);
  const bool multicast = d.take("multicast::cluster");
  const Slot ranks = multicast ? d.source(tensor && !im2col ? 3 : 4) : 0;
  d.emit([=, to = d.address(0, Space::kShared), signal = d.address(tensor ? 2 : 3, Space::kShared)](
             Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) {
      const std::vector<Link> links = plan(warp, lane, address_of(warp, to, lane));
      count_bytes(warp, links);
      std::vector<Piece> pieces;
      pieces.reserve(links.size());
      for (const Link& link : links) pieces.push_back({link.shared, kChunkBytes, link.read()});
      const u32 barrier = address_of(warp, signal, lane);
      if (!multicast) return send(warp, lane, barrier, pieces, true);
      for_lanes(warp[ranks][lane] & 0xFFFF, [&](int rank) {
        for (Piece& piece : pieces) piece.address = in_block(piece.address, rank);
        send(warp, lane, in_block(barrier, rank), pieces, true);
      });
    });
  });
}

void decode_bulk_store(Decoder& d, bool tensor) {
  const bool im2col = d.take_one({"tile", "im2col_no_offs"}) == 1;
  const Plan plan = tensor ? plan_tensor(d, 0, im2col, {}) : plan_linear(d, 0);
  d.emit([=, from = d.address(1, Space::kShared)](Warp& warp, Mask mask) {
    for_lanes(mask, [&](int lane) {
      Copies& copies = warp.bulk_stores[lane];
      const Touch touch = warp.touch_async(Use::kRead, copies, true);
      const std::vector<Link> links = plan(warp, lane, address_of(warp, from, lane));
      count_bytes(warp, links);
      for (const Link& link : links) {
        const SharedPlace place = find_shared(warp, lane, link.shared, kChunkBytes, kChunkBytes);
        if (link.size == 0) continue;
        record(warp, lane, place, link.size, touch);
        Delivery delivery{link.global, link.size, touch.time};
        std::memcpy(&delivery.data, place.pointer(), link.size);
        copies.deliveries.push_back(delivery);
      }
    });
  });
}

void decode_bulk(Decoder& d) {
  if (decode_groups(d, &Warp::bulk_stores)) return;
  const bool tensor = d.take("tensor");
  d.ignore_hints();
  Decoder::require(d.take("global"), "copies within shared memory");
  d.take_space();
  if (d.take("prefetch")) {
    d.ignore({"1d", "2d", "3d", "4d", "5d", "tile", "im2col"});
    d.emit_nothing();
  } else if (d.take("bulk_group")) {
    decode_bulk_store(d, tensor);
  } else {
    Decoder::require(d.take("mbarrier::complete_tx::bytes"));
    decode_bulk_load(d, tensor);
  }
}

}  // namespace

bool decode_copy(Decoder& d) {
  if (d.opcode() != "cp" || !d.take("async") || d.take("reduce")) return false;
  if (d.take("bulk")) {
    decode_bulk(d);
  } else if (d.take("mbarrier")) {
    decode_copy_arrival(d);
  } else if (!decode_groups(d, &Warp::copies)) {
    decode_small_copy(d);
  }
  return true;
}

}  // namespace kiln::emulator
