#pragma once

#include "device/load/box_prologue.cuh"
#include "device/load/direct_sum.cuh"
#include "device/store/box.cuh"

namespace kiln::device::depthwise {

// A depthwise filter, with y's channels and with its taps in the order of Reach.
KILN_INLINE Frame filter_frame(const Shape& shape) {
  Frame frame{{1, 1, 1, shape.groups * shape.k, 1}, {.channel = shape.w_strides.outer}};
  const bool reversed = shape.flip != shape.transposed();
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    const i64 stride = shape.w_strides.spatial[axis];
    frame.size[axis] = shape.axes[axis].filter;
    frame.strides.spatial[axis] = reversed ? -stride : stride;
    if (reversed) frame.base += (frame.size[axis] - 1) * stride;
  }
  return frame;
}

// A CTA's tiles: of those that have its groups, every `params.slices`th. CTAs with neighbouring
// groups are neighbours, so that in a channels-last tensor they read the same lines at one time.
//
// A filter gradient has CTAs for each section of the filter. An fprop goes through them in turn.
//
// Layer::kConfig has a `tiling` and the boxes `source` and `dest`. A stage takes stage_bytes(), and
// holds the source's box, followed in a filter gradient by dy's.
template <class Layer>
class Tiles {
  using In = typename Layer::In;
  static constexpr auto kConfig = Layer::kConfig;
  static constexpr Tiling kTiling = kConfig.tiling;
  static constexpr bool kFprop = Layer::kShape.pass != Pass::kBackwardFilter;
  static constexpr int kStageBytes = kConfig.stage_bytes(Layer::kShape);
  static constexpr int kSourceBytes = kConfig.source.bytes(sizeof(In));
  static constexpr u32 kBlocks = ceil_div(+Layer::kShape.groups, kTiling.size[kChannel]);
  static constexpr u32 kOwnSections = kFprop ? 1 : kTiling.sections(Layer::kShape).product();
  static_assert(Layer::kShape.c == 1 && kSame<RealOf<In>, float>);
  static_assert(kTiling.threads % 32 == 0 && (kTiling.stages == 1 || kTiling.stages == 2));

 public:
  KILN_INLINE Tiles(const Params& params, const Shape& shape) : params_(params), shape_(shape) {}

  static KILN_INLINE int slice() { return blockIdx.x / (kBlocks * kOwnSections); }
  static KILN_INLINE int first_group() {
    constexpr int kGroups = kTiling.size[kChannel];
    return blockIdx.x % kBlocks * kGroups;
  }
  // The place among the sections of the one with that number, and its first tap.
  static KILN_INLINE Index section_at(u32 index) {
    constexpr Index kSections = kTiling.sections(Layer::kShape);
    return unravel(index, kSections, 0);
  }
  static KILN_INLINE Index first_tap(const Index& section) {
    constexpr Index kSection = kTiling.section;
    return section * kSection;
  }
  // The section that for_each() loads.
  static KILN_INLINE Index own_section() { return section_at(blockIdx.x / kBlocks % kOwnSections); }
  static KILN_INLINE char* past_stages() { return shared_memory() + kTiling.stages * kStageBytes; }
  static KILN_INLINE const In* dy_of(const In* stage) { return stage + kSourceBytes / sizeof(In); }

  // Calls prepare() while the first tile loads, and then use(stage, corner, tile) for each. A
  // barrier comes before every use, and none after the last.
  template <class Prepare, class Use>
  KILN_INLINE void for_each(Prepare prepare, Use use) const {
    const u32 count = counts().product();
    u32 tile = slice();
    follow_previous_kernel();
    load(tile, 0);
    prepare();
#pragma unroll 1
    for (int buffer = 0;; buffer = (buffer + 1) % kTiling.stages) {
      const u32 next = tile + params_.slices;
      await(corner_of(tile), own_section(), buffer);
      if (kTiling.stages == 2 && next < count) load(next, 1 - buffer);
      use(stage(buffer), corner_of(tile), tile);
      if (next >= count) break;
      if constexpr (kTiling.stages == 1) {
        __syncthreads();
        load(next, 0);
      }
      tile = next;
    }
  }

  // In the use of an fprop's only stage, replaces its sources with those of another section, and
  // calls prepare() while they load.
  template <class Prepare>
  KILN_INLINE void turn_to(const Index& section, const Index& corner, Prepare prepare) const {
    __syncthreads();
    load_source(corner, section, 0);
    commit_copies();
    prepare();
    await(corner, section, 0);
  }

  // Of a filter gradient. `place` is a tap and a channel of y.
  KILN_INLINE void store_tap(const Index& place, float sum) const {
    const Frame frame = filter_frame(shape_);
    if (!frame.contains(place)) return;
    const i64 offset = frame.offset(place);
    Epilogue<Layer>(params_).store(sum, 0, {offset + slice() * params_.slice_stride, offset, true});
  }

  // What store_tap() is due, worked out slowly from this CTA's tiles and that tap's own terms.
  KILN_INLINE float sum_tap(const Index& place) const {
    constexpr Index kSize = kTiling.size.with(kChannel, 1), kSpacing = kTiling.spacing;
    if (!filter_frame(shape_).contains(place)) return 0;
    Point<int> tap{place[kChannel]};
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis)
      tap.at[axis] = shape_.flip ? shape_.axes[axis].filter - 1 - place[axis] : place[axis];
    WgradSum<Layer> sum(params_, shape_, tap, 0);
#pragma unroll 1
    for (u32 tile = slice(); tile < counts().product(); tile += params_.slices) {
#pragma unroll 1
      for (u32 i = 0; i < kSize.product() && !sum.is_nan(); ++i) {
        const Index pixel = corner_of(tile) + unravel(i, kSize, 0) * kSpacing;
        if (tiled_frame(shape_).contains(pixel)) sum.add(pixel_of(pixel));
      }
    }
    return sum.value();
  }

 private:
  static KILN_INLINE In* stage(int buffer) {
    return reinterpret_cast<In*>(shared_memory() + buffer * kStageBytes);
  }

  KILN_INLINE Index counts() const {
    constexpr Tiling kLocal = kTiling;
    return kLocal.count(shape_).with(kChannel, 1);
  }

  // In the tiled frame.
  KILN_INLINE Index corner_of(u32 tile) const {
    constexpr Index kSize = kTiling.size, kSpacing = kTiling.spacing;
    Index corner = unravel(tile, counts(), 0);
#pragma unroll
    for (int dim = 0; dim < kDims; ++dim) {
      const u32 index = corner[dim];
      corner[dim] = index / kSpacing[dim] * (kSize[dim] * kSpacing[dim]) + index % kSpacing[dim];
    }
    return corner.with(kChannel, first_group() * shape_.dest_channels());
  }

  // The corner of the source's box.
  KILN_INLINE Index in_source(const Index& corner, const Index& section) const {
    constexpr Reach kReach[] = {kTiling.reach(Layer::kShape, 0), kTiling.reach(Layer::kShape, 1),
                                kTiling.reach(Layer::kShape, 2)};
    constexpr Index kPitch{kTiling.section_pitch(Layer::kShape, 0),
                           kTiling.section_pitch(Layer::kShape, 1),
                           kTiling.section_pitch(Layer::kShape, 2), 0, 0};
    return section * kPitch + Index{kReach[0].first + kReach[0].advance(corner[0]) - kTiling.lead,
                                    kReach[1].first + kReach[1].advance(corner[1]),
                                    kReach[2].first + kReach[2].advance(corner[2]),
                                    first_group() * shape_.source_channels(), corner[kImage]};
  }

  KILN_INLINE void load_source(const Index& corner, const Index& section, int buffer) const {
    load_box<kConfig.source, kTiling.threads>(
        stage(buffer), static_cast<const In*>(shape_.transposed() ? params_.y : params_.x),
        source_frame(shape_), in_source(corner, section));
  }

  KILN_INLINE void await(const Index& corner, const Index& section, int buffer) const {
    await_source<Layer, kConfig.source, kTiling.threads, 0>(
        stage(buffer), params_, source_frame(shape_), in_source(corner, section));
    __syncthreads();
  }

  KILN_INLINE void load(u32 tile, int buffer) const {
    const Index corner = corner_of(tile);
    load_source(corner, own_section(), buffer);
    if constexpr (!kFprop) {
      load_box<kConfig.dest, kTiling.threads>(stage(buffer) + kSourceBytes / sizeof(In),
                                              static_cast<const In*>(params_.y),
                                              tiled_frame(shape_), corner);
    }
    commit_copies();
  }

  const Params& params_;
  const Shape& shape_;
};

}  // namespace kiln::device::depthwise
