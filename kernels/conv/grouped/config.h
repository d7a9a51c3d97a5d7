#pragma once

#include "device/core/phases.h"
#include "device/store/box_moments.h"

// What the host and the device both know of the narrow kernels. Their unit of pixels is a strip:
// 8 positions wide, which is one matrix of ldmatrix, and a few rows tall. Their unit of channels is
// a bundle: a group, or as many small ones as fill the depth of an MMA.
namespace kiln::device::grouped {

constexpr int kStripWidth = 8;
constexpr int kDepthBytes = 32;  // of one MMA

// What a pixel takes of shared memory: a power of two, for the swizzle.
KILN_CONSTEXPR int slot_for(int bytes) {
  int slot = kDepthBytes;
  while (slot < bytes) slot *= 2;
  return slot;
}

// The strips of a CTA. A warp takes two, and they lie in the same rows unless `abreast` is odd.
struct Tile {
  int rows = 1;  // of each strip
  int across = 2;
  int down = 1;
  int images = 1;
  bool folded = false;  // in one dimension, each row carries on where the one above ended
  KILN_FIELDS(rows, across, down, images, folded);

  [[nodiscard]] KILN_CONSTEXPR int width() const { return across * kStripWidth; }
  [[nodiscard]] KILN_CONSTEXPR int height() const { return down * rows; }
  [[nodiscard]] KILN_CONSTEXPR int span() const { return width() * (folded ? height() : 1); }
  [[nodiscard]] KILN_CONSTEXPR int abreast() const { return across * images; }
  [[nodiscard]] KILN_CONSTEXPR int pairs() const { return abreast() * down / 2; }

  // In positions, which a strided data gradient has a block of pixels for each of.
  [[nodiscard]] KILN_CONSTEXPR Index size() const {
    return {span(), folded ? 1 : height(), 1, 1, images};
  }

  // The step of so many columns and rows. NVRTC 13.0 leaves the rest of a partial Index unset if it
  // is an arm of a conditional.
  [[nodiscard]] KILN_CONSTEXPR Index step(int columns, int rows) const {
    return {columns + (folded ? rows * width() : 0), folded ? 0 : rows};
  }
  // Where in the tile a strip starts.
  [[nodiscard]] KILN_CONSTEXPR Index strip(u32 index) const {
    return step(index % across * kStripWidth, index / abreast() * rows)
        .with(kImage, index / across % images);
  }
  // Its number among those of its image.
  [[nodiscard]] KILN_CONSTEXPR int within_image(u32 index) const {
    return index / abreast() * across + index % across;
  }
};

// The tiles that cover a layer. Each has one plane of the destination's depth.
struct Cover {
  Index side;
  Index count;

  KILN_CONSTEXPR Cover(const Shape& shape, const Tile& tile)
      : side(tile.size()),
        count(Index{static_cast<int>(positions_on(shape, 0)),
                    static_cast<int>(positions_on(shape, 1)), static_cast<int>(shape.dest_size(2)),
                    1, static_cast<int>(shape.extents.batch)}
                  .over(side)) {}

  [[nodiscard]] KILN_CONSTEXPR int tiles() const { return static_cast<int>(count.product()); }
  [[nodiscard]] KILN_CONSTEXPR Index corner(u32 index) const {
    return unravel(index, count, 0) * side;
  }
};

// One pixel to each position.
constexpr Walk kPointwise{.phases = 1, .stride = 1};

// What a tile reads of a tensor, as it lies in shared memory: images, rows, slots, bundles. A strip
// reads 8 neighbouring slots at any tap, and its rows are a constant apart.
struct Patch {
  Tile tile;
  Walk along_w;
  Walk along_h;
  int bundles = 1;
  int run_bytes = kDepthBytes;  // of each bundle

  [[nodiscard]] KILN_CONSTEXPR int rows() const {
    return (tile.size()[1] - 1) * along_h.stride + along_h.reach + 1;
  }
  [[nodiscard]] KILN_CONSTEXPR int columns() const {
    return (tile.span() - 1) * along_w.stride + along_w.reach + 1;
  }
  // From the first that a strip reads to the last.
  [[nodiscard]] KILN_CONSTEXPR int strip_rows() const {
    return (tile.rows - 1) * along_h.stride + along_h.reach + 1;
  }
  // Of each residue.
  [[nodiscard]] KILN_CONSTEXPR int slot_count() const {
    return tile.span() + along_w.reach / along_w.stride;
  }
  // A filter narrower than its stride reads only some residues.
  [[nodiscard]] KILN_CONSTEXPR Slots slots() const {
    const int bytes = slot_for(bundles * run_bytes);
    return {bytes, kCopyBytes, along_w.stride, smaller(along_w.stride, along_w.reach + 1),
            round_up(slot_count() * bytes, kLineBytes)};
  }
  [[nodiscard]] KILN_CONSTEXPR int row_bytes() const {
    return slots().residues * slots().residue_bytes;
  }
  // From one row of a strip to the next, at stride 1.
  [[nodiscard]] KILN_CONSTEXPR int strip_pitch() const {
    return tile.folded ? tile.width() * slots().bytes : row_bytes();
  }
  [[nodiscard]] KILN_CONSTEXPR int bytes() const { return tile.images * rows() * row_bytes(); }

  // Of the pixel that is `reach` columns on from the corner of the window of `place`.
  [[nodiscard]] KILN_CONSTEXPR int offset(const Index& place, u32 reach, u32 byte) const {
    return (place[kImage] * rows() + place[1] * along_h.stride) * row_bytes() +
           slots().offset(reach % along_w.stride, place[0] + reach / along_w.stride, byte);
  }

  // Tiles start on a vector, so the halo always starts the same number of pixels into one.
  [[nodiscard]] KILN_CONSTEXPR Box box(const Access& access, int element_bytes) const {
    const int row = row_bytes() / element_bytes;
    return {.size = {columns(), rows(), 1, bundles * run_bytes / element_bytes, tile.images},
            .pitch = {0, row, 0, 1, rows() * row},
            .along = access.along,
            .vector = access.vector,
            .lead = access.along == 0 ? along_w.lower & (access.vector - 1) : 0,
            .slots = slots()};
  }
};

// What both kernels are told.
struct CtaConfig {
  Tile tile;
  int packed = 1;   // groups in a bundle
  int bundles = 1;  // of a CTA
  int stages = 2;
  int resident = 1;
  bool staggered = false;  // half the warps start their copies late
  int store_vector = 1;
  KILN_FIELDS(tile, packed, bundles, stages, resident, staggered, store_vector);

  [[nodiscard]] KILN_CONSTEXPR int bundle_blocks(const Shape& shape) const {
    return ceil_div(shape.groups, packed * bundles);
  }
};

// How an fprop's results are put together in shared memory.
enum class Staging { kNone, kLines, kRows };

// The forward pass and the data gradient. A CTA keeps the filter of one slab of the destination's
// channels. Each of its warps has a role, which is some of those, and a pair of strips.
struct FpropConfig {
  CtaConfig cta;
  int parts = 1;      // warps that split a bundle's destination channels
  int fragments = 2;  // of 8 channels, in each part
  int depth = 1;      // MMAs that a patch has channels for
  Access source;
  int filter_vector = 1;
  bool filter_transposed = false;  // its vectors run along the destination's channels
  Staging staging = Staging::kNone;
  int staged_vector = 1;  // in which staged results are written
  int element_bytes = 2;
  KILN_FIELDS(cta, parts, fragments, depth, source, filter_vector, filter_transposed, staging,
              staged_vector, element_bytes);

  static constexpr int kFragmentBytes = 8 * kDepthBytes;

  [[nodiscard]] KILN_CONSTEXPR int roles() const { return cta.bundles * parts; }
  [[nodiscard]] KILN_CONSTEXPR int warps() const { return roles() * cta.tile.pairs(); }
  [[nodiscard]] KILN_CONSTEXPR int dest_blocks(const Shape& shape) const {
    return ceil_div(cta.packed * shape.dest_channels(), parts * fragments * 8);
  }
  [[nodiscard]] KILN_CONSTEXPR int slabs(const Shape& shape) const {
    return cta.bundle_blocks(shape) * dest_blocks(shape);
  }
  [[nodiscard]] KILN_CONSTEXPR int chunks(const Shape& shape) const {
    return ceil_div(cta.packed * shape.source_channels() * element_bytes, depth * kDepthBytes);
  }
  // A step is a patch: a chunk of channels at one depth.
  [[nodiscard]] KILN_CONSTEXPR int steps(const Shape& shape) const {
    return shape.axes[2].filter * chunks(shape);
  }
  [[nodiscard]] KILN_CONSTEXPR Patch patch(const Shape& shape) const {
    return {cta.tile, walk_of(shape, 0), walk_of(shape, 1), cta.bundles, depth * kDepthBytes};
  }
  // Of a destination pixel.
  [[nodiscard]] KILN_CONSTEXPR int role_bytes() const { return fragments * 8 * element_bytes; }
  [[nodiscard]] KILN_CONSTEXPR int staged_slot_bytes() const {
    return slot_for(roles() * role_bytes());
  }
  // Of a destination channel. A warp writes to every other one, and those start a sector apart.
  [[nodiscard]] KILN_CONSTEXPR int staged_plane_bytes(const Shape& shape) const {
    return round_up(pixels(shape) * element_bytes, kLineBytes / 2) + kSectorBytes / 2;
  }
  [[nodiscard]] KILN_CONSTEXPR int staging_bytes(const Shape& shape) const {
    if (staging == Staging::kRows) return roles() * fragments * 8 * staged_plane_bytes(shape);
    return staging == Staging::kLines ? pixels(shape) * staged_slot_bytes() : 0;
  }
  // A warp writes a sector of each of four pixels at a time, which the slots' swizzle spreads.
  [[nodiscard]] KILN_CONSTEXPR Box staging_box(const Shape& shape) const {
    const int across = walk_of(shape, 0).phases;
    const Index size =
        cta.tile.size() * Index{across, walk_of(shape, 1).phases, 1, roles() * fragments * 8, 1};
    if (staging == Staging::kRows) {
      return {
          .size = size,
          .pitch = {1, size[0], 0, staged_plane_bytes(shape) / element_bytes, size[0] * size[1]},
          .vector = staged_vector};
    }
    const int bytes = staged_slot_bytes(), row = size[0] * bytes / element_bytes;
    return {.size = size,
            .pitch = {0, row, 0, 1, size[1] * row},
            .along = kChannel,
            .vector = staged_vector,
            .slots = {bytes, kSectorBytes, across, across, cta.tile.span() * bytes}};
  }
  // Each strip is a part.
  [[nodiscard]] KILN_CONSTEXPR MomentsTable moments_table() const {
    return {cta.tile.images, cta.tile.across * cta.tile.down, roles() * fragments * 8};
  }
  // That a tile writes.
  [[nodiscard]] KILN_CONSTEXPR int pixels(const Shape& shape) const {
    return cta.tile.pairs() * 2 * kStripWidth * pixels_per_lane(shape);
  }
  // In each strip.
  [[nodiscard]] KILN_CONSTEXPR int pixels_per_lane(const Shape& shape) const {
    return cta.tile.rows * walk_of(shape, 0).phases * walk_of(shape, 1).phases;
  }
  // Of one tap, for all chunks and roles.
  [[nodiscard]] KILN_CONSTEXPR int tap_bytes(const Shape& shape) const {
    return chunks(shape) * roles() * depth * fragments * kFragmentBytes;
  }
};

// The filter gradient. A CTA sums one slab of one plane of the filter over a slice of the tiles.
struct WgradConfig {
  static constexpr int kBlock = 16;  // channels

  // How a bundle's channels of x, or of dy, are shared out.
  struct Side {
    int blocks = 1;  // of each warp
    int parts = 1;   // warps
    Access access;
    KILN_FIELDS(blocks, parts, access);

    [[nodiscard]] KILN_CONSTEXPR int channels() const { return parts * blocks * kBlock; }
  };

  CtaConfig cta;
  Side x;
  Side y;
  int tap_parts = 1;  // warps that split the filter's columns
  int element_bytes = 2;
  KILN_FIELDS(cta, x, y, tap_parts, element_bytes);

  [[nodiscard]] KILN_CONSTEXPR int block_bytes() const { return kBlock * element_bytes; }
  [[nodiscard]] KILN_CONSTEXPR int bytes_of(const Side& side) const {
    return side.channels() * element_bytes;
  }
  [[nodiscard]] KILN_CONSTEXPR int roles() const {
    return cta.bundles * x.parts * y.parts * tap_parts;
  }
  [[nodiscard]] KILN_CONSTEXPR int warps() const { return roles() * cta.tile.pairs(); }
  [[nodiscard]] KILN_CONSTEXPR int x_blocks(const Shape& shape) const {
    return ceil_div(cta.packed * shape.c, x.channels());
  }
  [[nodiscard]] KILN_CONSTEXPR int y_blocks(const Shape& shape) const {
    return ceil_div(cta.packed * shape.k, y.channels());
  }
  [[nodiscard]] KILN_CONSTEXPR int slabs(const Shape& shape) const {
    return x_blocks(shape) * y_blocks(shape) * shape.axes[2].filter * cta.bundle_blocks(shape);
  }
  [[nodiscard]] KILN_CONSTEXPR int tap_columns(const Shape& shape) const {
    return ceil_div(shape.axes[0].filter, tap_parts);
  }
  // Of 16 by 8 accumulators, in each warp.
  [[nodiscard]] KILN_CONSTEXPR int fragments(const Shape& shape) const {
    return shape.axes[1].filter * tap_columns(shape) * y.blocks * 2 * x.blocks;
  }
  [[nodiscard]] KILN_CONSTEXPR Patch x_patch(const Shape& shape) const {
    return {cta.tile, walk_of(shape, 0), walk_of(shape, 1), cta.bundles, bytes_of(x)};
  }
  [[nodiscard]] KILN_CONSTEXPR Patch y_patch() const {
    return {cta.tile, kPointwise, kPointwise, cta.bundles, bytes_of(y)};
  }
};

}  // namespace kiln::device::grouped
