#pragma once

#include "conv/grouped/patch.cuh"
#include "conv/grouped/transposed.cuh"
#include "device/store/epilogue.cuh"

// The filter gradient of layers with few channels in a group, on mma.sync. The channels of dy lie
// on M, those of x on N, and a row of two strips is the depth, or of one in TF32. A warp keeps the
// accumulators of all its taps, and goes down its strips with a window of x's rows in registers, so
// that it reads a row of dy once and a row of x once for each column of taps. Products between two
// groups are thrown away.
namespace kiln::device::narrow_wgrad {

using namespace grouped;
using Config = WgradConfig;

constexpr int kBlock = WgradConfig::kBlock;

// The part of the filter that some warps sum, each over its own strips. Channels count from the
// start of the bundle.
template <class Layer>
struct Share {
  static constexpr WgradConfig kConfig = Layer::kConfig;

  int bundle;
  int x_channel;
  int y_channel;
  int column;
  int depth;

  KILN_INLINE Share(u32 slab, u32 role) {
    constexpr WgradConfig config = kConfig;
    constexpr Shape shape = Layer::kShape;
    const Point<u32> block =
        unflatten(slab, config.x_blocks(shape), config.y_blocks(shape), shape.axes[2].filter);
    const Point<u32> part = unflatten(role, config.x.parts, config.y.parts, config.tap_parts);
    bundle = block.outer * config.cta.bundles + part.outer;
    x_channel = block.at[0] * config.x.channels() + part.at[0] * config.x.blocks * kBlock;
    y_channel = block.at[1] * config.y.channels() + part.at[1] * config.y.blocks * kBlock;
    column = part.at[2] * config.tap_columns(shape);
    depth = block.at[2];
  }
};

template <class Layer>
class AccTile {
  using In = typename Layer::In;
  static constexpr WgradConfig kConfig = Layer::kConfig;
  static constexpr Patch kX = kConfig.x_patch(Layer::kShape), kY = kConfig.y_patch();
  static constexpr int kRows = Layer::kShape.axes[1].filter;
  static constexpr int kColumns = kConfig.tap_columns(Layer::kShape);
  static constexpr int kXBlocks = kConfig.x.blocks, kYBlocks = kConfig.y.blocks;
  static constexpr int kFragments = kConfig.fragments(Layer::kShape);
  static constexpr int kRoles = kConfig.roles(), kPairs = kConfig.cta.tile.pairs();
  static constexpr int kBlockBytes = kConfig.block_bytes();
  using X = Transposed<In, false, kX.slots().bytes>;
  using Y = Transposed<In, true, kY.slots().bytes>;
  static constexpr int kLoads = X::kLoads;

 public:
  KILN_INLINE AccTile(const Shape& shape, u32 warp) : shape_(shape), warp_(warp) {
    constexpr Patch x = kX, y = kY;
    const Share<Layer> share(0, warp % kRoles);
    const int x_byte = share.bundle * x.run_bytes + share.x_channel * sizeof(In) + X::byte();
    const int y_byte = share.bundle * y.run_bytes + share.y_channel * sizeof(In) + Y::byte();
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
#pragma unroll
      for (int i = 0; i < kColumns * kXBlocks; ++i) {
        const int column = smaller(share.column + i / kXBlocks, shape.axes[0].filter - 1);
        x_tops_[i][load] = x.offset(place<X>(0, load), tap_reach(shape, 0, column),
                                    x_byte + i % kXBlocks * kBlockBytes);
      }
#pragma unroll
      for (int i = 0; i < kYBlocks; ++i)
        y_tops_[i][load] = y.offset(place<Y>(0, load), 0, y_byte + i * kBlockBytes);
    }
  }

  KILN_INLINE void add(const char* x, const char* y, const char* zeros, const Index& corner) {
#pragma unroll 1
    for (int pass = 0; pass < X::kPasses; ++pass)
      add_pass(x + distance<kX>(pass), y + distance<kY>(pass), zeros, corner, pass);
  }

  // Adds up the warps of each role, through shared memory that is no longer in use.
  KILN_INLINE void store(const Params& params, char* buffer, int slab, int slice) const {
    constexpr int kVector = kConfig.cta.store_vector;
    auto* parts = reinterpret_cast<Vector<float, 4>*>(buffer) + lane_index();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const float (&own)[4] = values_[i / kRowFragments][i % kRowFragments];
      parts[(warp_ * kFragments + i) * 32] = {own[0], own[1], own[2], own[3]};
    }
    __syncthreads();

    const Epilogue<Layer> epilogue(params);
    const u32 c = shape_.c, k = shape_.k;
#pragma unroll 2
    for (u32 index = warp_; index < kRoles * kFragments; index += kRoles * kPairs) {
      Vector<float, 4> acc = parts[index * 32];
#pragma unroll
      for (int pair = 1; pair < kPairs; ++pair) {
        const Vector<float, 4> part = parts[(pair * kRoles * kFragments + index) * 32];
#pragma unroll
        for (int i = 0; i < 4; ++i) acc[i] += part[i];
      }
      const Share<Layer> share(slab, index / kFragments);
      const Point<int> at = fragment(index % kFragments);
#pragma unroll
      for (int i = 0; i < 4; i += kVector) {
        const u32 x = X::channel(share.x_channel + at.at[0] * 8 + lane_index() % 4 * 2 + i % 2);
        const u32 y =
            Y::channel(share.y_channel + at.at[2] * kBlock + lane_index() / 4 + i / 2 * 8);
        const Point<int> tap{static_cast<int>(share.bundle * kConfig.cta.packed * k + y),
                             {share.column + at.at[1], at.outer, share.depth}};
        const bool valid = x / c == y / k && y < kConfig.cta.packed * k &&
                           tap.outer < shape_.groups * shape_.k &&
                           tap.at[0] < shape_.axes[0].filter;
        const i64 offset = tap.offset(shape_.w_strides) + x % c * shape_.w_strides.channel;
        Vector<float, kVector> values;
#pragma unroll
        for (int j = 0; j < kVector; ++j) values[j] = epilogue.terms(0)(acc[i + j]);
        epilogue.finish_if(values, {offset + slice * params.slice_stride, offset, valid});
      }
    }
  }

 private:
  // A position past the edge of y has a dy of zero, but must not pair that with a NaN in x. So its
  // lane reads `zeros` instead, in the same banks, and whole rows past the edge are left out.
  KILN_INLINE void add_pass(const char* x, const char* y, const char* zeros, const Index& corner,
                            int pass) {
    constexpr Tile tile = kX.tile;
    constexpr int kFold = tile.folded ? tile.width() : 0;
    constexpr int kXPitch = kX.strip_pitch(), kYPitch = kY.strip_pitch(), kSpan = kX.strip_rows();
    constexpr bool kFitsAcross = is_multiple(Layer::kShape.extents.y[0], tile.span());
    constexpr bool kFitsDown =
        tile.folded || is_multiple(Layer::kShape.extents.y[1], tile.height());
    int columns_left[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load)
      columns_left[load] = shape_.extents.y[0] - (corner + place<X>(pass, load))[0];
    const int rows_left = shape_.extents.y[1] - (corner + strip(0))[1];

    Fragment window[kSpan][kColumns * kXBlocks];
    bool loaded[kSpan] = {};
#pragma unroll
    for (int row = 0; row < tile.rows; ++row) {
      if (!kFitsDown && row >= rows_left) break;
      Fragment gradient[kYBlocks];
#pragma unroll
      for (int i = 0; i < kYBlocks; ++i)
        gradient[i] = read<Y>([&](int load) { return y + y_tops_[i][load] + row * kYPitch; });
#pragma unroll
      for (int tap = 0; tap < kRows; ++tap) {
        const int source = row * shape_.axes[1].stride + tap_reach(shape_, 1, tap);
        if (loaded[source]) continue;
        loaded[source] = true;
#pragma unroll
        for (int i = 0; i < kColumns * kXBlocks; ++i) {
          window[source][i] = read<X>([&](int load) {
            const int top = x_tops_[i][load];
            const bool inside = kFitsAcross || row * kFold < columns_left[load];
            return inside ? x + top + source * kXPitch : zeros + (top & (kLineBytes - 1));
          });
        }
      }
#pragma unroll
      for (int tap = 0; tap < kRows; ++tap)
        multiply(values_[tap], gradient,
                 window[row * shape_.axes[1].stride + tap_reach(shape_, 1, tap)]);
    }
  }

  template <class Side, class AddressOf>
  static KILN_INLINE Fragment read(AddressOf address_of) {
    const char* from[kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) from[load] = address_of(load);
    return Side::load(from);
  }

  // A row of taps has fragments for each 8 channels of x, column of taps and block of dy.
  static constexpr int kRowFragments = kFragments / kRows;
  static KILN_INLINE Point<int> fragment(int index) {
    return unflatten(index, 2 * kXBlocks, kColumns, kYBlocks);
  }

  static KILN_INLINE void multiply(float (&acc)[kRowFragments][4], const Fragment* gradient,
                                   const Fragment* pixels) {
    constexpr int kEach = kRowFragments / kYBlocks;
#pragma unroll
    for (int i = 0; i < kRowFragments; ++i) {
      const Fragment& both = pixels[i % kEach / 2];
      mma_sync<In>(acc[i], gradient[i / kEach], both[i % 2 * 2], both[i % 2 * 2 + 1]);
    }
  }

  KILN_INLINE Index strip(int half) const {
    constexpr Tile tile = kX.tile;
    return tile.strip(warp_ / kRoles * 2 + half);
  }

  // Of a pixel whose address the lane gives.
  template <class Side>
  KILN_INLINE Index place(int pass, int load) const {
    return strip(pass + Side::strip()) + Index{Side::column(load)};
  }

  // From the first pass's addresses. The swizzle is the same in every strip.
  template <Patch kPatch>
  KILN_INLINE int distance(int pass) const {
    constexpr Patch patch = kPatch;
    return patch.offset(strip(pass), 0, 0) - patch.offset(strip(0), 0, 0);
  }

  static KILN_CONSTEXPR bool is_multiple(Extent compiled, int side) {
    return compiled != kRuntime && compiled % side == 0;
  }

  const Shape& shape_;
  u32 warp_;
  // The lane's offsets in the first row of each patch.
  int x_tops_[kColumns * kXBlocks][kLoads];
  int y_tops_[kYBlocks][kLoads];
  float values_[kRows][kRowFragments][4] = {};
};

template <class Layer>
__global__ void __launch_bounds__(Layer::kConfig.warps() * 32, Layer::kConfig.cta.resident)
    kernel(const __grid_constant__ Params params) {
  using In = typename Layer::In;
  constexpr WgradConfig config = Layer::kConfig;
  constexpr Patch x_patch = config.x_patch(Layer::kShape), y_patch = config.y_patch();
  constexpr u32 kSlabs = config.slabs(Layer::kShape);
  static_assert(config.element_bytes == sizeof(In) && config.cta.stages >= 2);
  const Shape shape = resolve<Layer>(params.extents);
  constexpr int kXPadded = config.x_blocks(Layer::kShape) * config.x.channels();
  constexpr int kYPadded = config.y_blocks(Layer::kShape) * config.y.channels();
  const Frame x = source_frame(shape, {config.cta.packed * shape.c, kXPadded});
  const Frame y = tiled_frame(shape, {config.cta.packed * shape.k, kYPadded});
  const Cover cover(shape, config.cta.tile);

  const int slab = blockIdx.x % kSlabs, slice = blockIdx.x / kSlabs;
  const int warp = warp_index();
  const Share<Layer> first(slab, 0);
  char* zeros = shared_memory();
  if (warp == 0) reinterpret_cast<u32*>(zeros)[lane_index()] = 0;
  Stages<config.cta.stages, x_patch.bytes() + y_patch.bytes()> stages(zeros + kLineBytes);

  using XCopy = PatchCopy<x_patch, config.x.access, config.warps(), In>;
  using YCopy = PatchCopy<y_patch, config.y.access, config.warps(), In>;
  const auto in_x = [&](const Index& corner) {
    return corner.with(2, source_plane(shape, corner[2], first.depth))
        .with(kChannel, first.bundle * kXPadded + first.x_channel);
  };

  int next_tile = slice;
  const auto load_next = [&] {
    char* buffer = stages.to_fill();
    if (next_tile < cover.tiles()) {
      const Index corner = cover.corner(next_tile);
      XCopy::start(buffer, params.x, x, in_x(corner));
      YCopy::start(buffer + x_patch.bytes(), params.y, y,
                   corner.with(kChannel, first.bundle * kYPadded + first.y_channel));
      next_tile += params.slices;
    }
    commit_copies();
  };
  // Of two warps that share a tensor core, one multiplies while the other starts its copies.
  const bool loads_late = config.cta.staggered && warp / 4 % 2 != 0;

  AccTile<Layer> acc(shape, warp);
  follow_previous_kernel();
  // The rounds before the first tile only fill the ring.
#pragma unroll 1
  for (int tile = slice - (config.cta.stages - 1) * params.slices; tile < cover.tiles();
       tile += params.slices) {
    const auto await = [&](char* oldest) {
      XCopy::template await<Layer, config.cta.stages>(oldest, params, x, in_x(cover.corner(tile)));
    };
    const char* buffer = tile < 0 ? nullptr : stages.to_read(await);
    if (!loads_late) load_next();
    if (tile >= 0) acc.add(buffer, buffer + x_patch.bytes(), zeros, cover.corner(tile));
    if (loads_late) load_next();
  }
  __syncthreads();
  acc.store(params, shared_memory(), slab, slice);
}

}  // namespace kiln::device::narrow_wgrad
