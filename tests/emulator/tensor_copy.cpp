#include "emulator/tensor_copy.h"

#include <algorithm>
#include <cstring>

#include "emulator/memory.h"
#include "emulator/ops/formats.h"

namespace kiln::emulator {
namespace {

using Point = std::array<i64, 5>;

// The last place on a spatial axis at which a window may start.
i64 last_corner(const fake::EncodedMap& map, int axis) {
  return i64{map.last[axis]} + map.upper[axis - 1];
}

std::string complaint(const TensorCopy& copy) {
  const fake::EncodedMap& map = copy.map;
  if (map.mark != fake::EncodedMap::kMark) return "the operand is no tensor map";
  if (map.rank != copy.rank || map.im2col != copy.im2col) {
    return fmt::format("the map is {} and has {} axes", map.im2col ? "im2col" : "tiled", +map.rank);
  }
  if (copy.shared % 128 != 0) return "misaligned: the shared address must be a multiple of 128";
  if (copy.start[0] * map.element_bytes % kChunkBytes != 0) {
    return "misaligned: the innermost coordinate must come to a multiple of 16 bytes";
  }
  if (copy.stores && std::ranges::min(copy.start) < 0) return "a store starts outside its tensor";
  if (map.swizzle_bytes > kChunkBytes && map.box[0] * map.element_bytes != map.swizzle_bytes) {
    return "the emulator doesn't know rows that are narrower than their swizzle";
  }
  for (int axis = 1; copy.im2col && axis + 1 < copy.rank; ++axis) {
    if (copy.start[axis] < map.lower[axis - 1] || copy.start[axis] > last_corner(map, axis)) {
      return fmt::format("coordinate {} lies outside the map's corners", copy.start[axis]);
    }
    if (copy.offsets[axis - 1] >= std::array{65536, 256, 32}.at(copy.rank - 3)) {
      return fmt::format("offset {} is too large for this rank", copy.offsets[axis - 1]);
    }
  }
  return {};
}

u32 row_count(const fake::EncodedMap& map) {
  if (map.im2col) return map.box[1];
  u32 rows = 1;
  for (int axis = 1; axis < map.rank; ++axis) rows *= (map.box[axis] - 1) / map.steps[axis] + 1;
  return rows;
}

// An im2col walk carries on across rows and images.
void advance(const TensorCopy& copy, Point& point) {
  const fake::EncodedMap& map = copy.map;
  for (int axis = 1; axis < copy.rank; ++axis) {
    point[axis] += map.steps[axis];
    if (axis + 1 == copy.rank) return;
    const i64 last = map.im2col ? last_corner(map, axis) : copy.start[axis] + map.box[axis] - 1;
    if (point[axis] <= last) return;
    point[axis] = map.im2col ? map.lower[axis - 1] : copy.start[axis];
  }
}

}  // namespace

std::array<u32, 4> Link::read() const {
  std::array<u32, 4> data{};
  if (fills_nan) data.fill(~0U);
  if (size != 0) std::memcpy(&data, global, size);
  for (u32 i = 0; rounds_to_tf32 && i < size / 4; ++i) {
    data[i] = narrow({Type::kTf32}, widen(kF32, data[i]));
  }
  return data;
}

std::vector<Link> links_of(const TensorCopy& copy, const Warp& warp, int lane) {
  if (const std::string what = complaint(copy); !what.empty()) warp.fail(lane, what);
  const fake::EncodedMap& map = copy.map;
  const i64 row_end = (i64{map.last[0]} + 1) * map.element_bytes;
  const Use use = copy.stores ? Use::kWrite : Use::kRead;
  std::vector<Link> links;
  Point point = copy.start;
  u32 shared = copy.shared;
  for (u32 rows = row_count(map); rows > 0; --rows, advance(copy, point)) {
    u64 row = map.address;
    bool inside = true;
    for (int axis = 1; axis < copy.rank; ++axis) {
      const i64 at = point[axis] + (axis + 1 < copy.rank ? copy.offsets[axis - 1] : 0);
      inside &= at >= 0 && at <= map.last[axis];
      row += at * map.strides[axis - 1];
    }
    const i64 begin = copy.start[0] * map.element_bytes;
    for (i64 at = begin; at < begin + map.box[0] * map.element_bytes; at += kChunkBytes) {
      const u32 size = inside && at >= 0 ? std::clamp<i64>(row_end - at, 0, kChunkBytes) : 0;
      links.push_back(
          {swizzle(shared, map.swizzle_bytes), size,
           size == 0 ? nullptr : find_global(warp, lane, use, row + at, size, kChunkBytes),
           map.fills_nan, map.rounds_to_tf32});
      shared += kChunkBytes;
    }
  }
  return links;
}

}  // namespace kiln::emulator
