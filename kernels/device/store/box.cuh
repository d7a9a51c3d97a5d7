#pragma once

#include "device/load/box.cuh"
#include "device/store/epilogue.cuh"

namespace kiln::device {

// An output that is `distance` from another, if it is `valid`.
struct Target {
  Index distance;
  bool valid;
};

// An fprop's ways to a destination with any strides: straight from registers, or through a box in
// shared memory. Values come with Epilogue::Terms applied, in vectors, of which the `i`th goes to
// target(i) from `place`. They are finished in place, where BoxMoments can take them.
template <class Layer>
class BoxStore {
  using Out = typename Layer::Out;

 public:
  KILN_INLINE BoxStore(const Params& params, const Shape& shape, Bundles bundles = {})
      : epilogue_(with_scales(params)),
        frame_(tiled_frame(shape, bundles)),
        z_frame_{frame_.size, shape.extents.z_strides, bundles} {}

  KILN_INLINE const Epilogue<Layer>& epilogue() const { return epilogue_; }
  KILN_INLINE const Frame& frame() const { return frame_; }

  // Starts a residual on its way, so that the epilogue waits only for the L2.
  KILN_INLINE void prefetch_z(const Index& place) const {
    if (frame_.contains(place)) prefetch_to_l2(epilogue_.z() + z_frame_.offset(place));
  }

  // Calls write(i, bits) with each vector's results.
  template <int kVector, int kCount, class Where, class Write>
  KILN_INLINE void finish(Vector<float, kVector> (&values)[kCount], const Index& place,
                          Where target, Write write) const {
    if constexpr (kSame<Out, int>) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        Vector<int, kVector> sums;
#pragma unroll
        for (int e = 0; e < kVector; ++e) sums[e] = values[i][e];
        write(i, narrowed<Out>(sums));
      }
    } else {
      const Out* z = epilogue_.z() + z_frame_.start(place);
      const auto z_of = [&](int i) {
        const auto [distance, valid] = target(i);
        return typename Epilogue<Layer>::Z{valid, z + z_frame_.distance(distance)};
      };
      epilogue_.finish(values, z_of, [&](int i, const Vector<float, kVector>& results) {
        write(i, narrowed<Out>(results));
      });
    }
  }

  template <int kVector, int kCount, class Where>
  KILN_INLINE void store(Vector<float, kVector> (&values)[kCount], const Index& place,
                         Where target) const {
    Out* out = epilogue_.out() + frame_.start(place);
    finish(values, place, target, [&](int i, const Bits<kVector * sizeof(Out)>& bits) {
      const auto [distance, valid] = target(i);
      store_if(valid, out + frame_.distance(distance), bits);
    });
  }

  // Of a box of values that have yet to be finished.
  template <Box kBox, int kThreads>
  KILN_INLINE void store_box(const float* from, const Index& corner) const {
    using Values = Vector<float, kBox.vector>;
    constexpr int kPitch = kBox.pitch[kBox.along];
    const auto read = [](const float* first) {
      Values values;
      if constexpr (kPitch == 1) {
        values = *reinterpret_cast<const Values*>(first);
      } else {
#pragma unroll
        for (int e = 0; e < kBox.vector; ++e) values[e] = first[e * kPitch];
      }
      return values;
    };
    for_each_batch<kBox, kThreads>(
        from, corner, read,
        [&](auto& batch, const Index& place, auto target) { store(batch, place, target); });
  }

  // Of a box of what finish() wrote, which takes half the room and traffic in a 16-bit type.
  template <Box kBox, int kThreads>
  KILN_INLINE void copy_box(const Out* from, const Index& corner) const {
    using Results = Bits<kBox.vector * sizeof(Out)>;
    const auto read = [](const Out* first) { return *reinterpret_cast<const Results*>(first); };
    for_each_batch<kBox, kThreads>(
        from, corner, read, [&](auto& batch, const Index& place, auto target) {
          Out* out = epilogue_.out() + frame_.start(place);
#pragma unroll
          for (int i = 0; i < sizeof(batch) / sizeof(Results); ++i) {
            const auto [distance, valid] = target(i);
            store_if(valid, out + frame_.distance(place, distance), batch[i]);
          }
        });
  }

 private:
  // A kernel makes its store first of all, and the epilogue reads these at once.
  static KILN_INLINE const Params& with_scales(const Params& params) {
    if constexpr (Layer::kEpilogue.residual_scale || Layer::kEpilogue.output_scale)
      follow_previous_kernel();
    return params;
  }

  // Reads the thread's vectors of a box a few at a time, and calls use(batch, place, target).
  template <Box kBox, int kThreads, class T, class Read, class Use>
  KILN_INLINE void for_each_batch(const T* from, const Index& corner, Read read, Use use) const {
    using Share = BoxShare<kBox, kThreads>;
    using Value = decltype(read(from));
    constexpr int kBatch =
        smaller<int>(+Share::kSteps, kBatchRegisters / 2 / ceil_div<int>(sizeof(Value), 4));
    const auto spaced = [](const Index& step) {
      constexpr Index kSpacing = kBox.spacing;
      return step * kSpacing;
    };
    const Share share(opaque(threadIdx.x));
    if (share.idle()) return;
    const Index place = corner + spaced(share.first());
#pragma unroll
    for (int done = 0; done < Share::kSteps; done += kBatch) {
      const auto takes = [&](int i) {
        return done + i < Share::kSteps && share.takes(Share::distance(done + i));
      };
      Value batch[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (takes(i)) batch[i] = read(locate<kBox>(from, share.first(), Share::distance(done + i)));
      }
      use(batch, place, [&](int i) {
        const Index distance = spaced(Share::distance(done + i));
        return Target{distance, bool(takes(i) & frame_.contains(place + distance))};
      });
    }
  }

  Epilogue<Layer> epilogue_;
  Frame frame_;
  Frame z_frame_;
};

}  // namespace kiln::device
