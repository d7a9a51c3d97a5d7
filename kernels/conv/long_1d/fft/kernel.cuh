#pragma once

#include "conv/long_1d/fft/screen.cuh"
#include "conv/long_1d/line.cuh"

// Long 1-D filters by overlap-save. One launch transforms the filter. In the next, each CTA takes
// two blocks of the signal, as the real and imaginary parts of one transform, multiplies by the
// filter's spectrum and transforms back, all on the chip. A filter longer than half a block is cut
// into partitions, whose products add up in the frequency domain.
//
// Outputs much quieter than the rest of their transform would drown in its rounding errors, or in
// its NaN. They get another attempt, with only the inputs that they read. The few at the very edge
// of something loud are summed directly.
namespace kiln::device::fft {

template <class Layer>
class OverlapSave {
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kRadix = kConfig.radix;
  static constexpr int kSize = kConfig.size();
  static constexpr int kOutputs = kConfig.outputs();
  using Transform = BlockTransform<kRadix>;
  // Each gains about 20 dB.
  static constexpr int kMostAttempts = 8;

 public:
  KILN_INLINE OverlapSave(const fft::Params& params, const Shape& shape)
      : params_(params), shape_(shape) {}

  // Conjugated, because this is a correlation, and with the inverse's factor.
  KILN_INLINE void make_spectrum() const {
    const int channel = blockIdx.x / kConfig.partitions,
              partition = blockIdx.x % kConfig.partitions;
    const Line<Layer> line(params_.common, shape_, 0, channel);
    const int first = partition * kConfig.partition_taps;
    const int taps = smaller(+kConfig.partition_taps, shape_.axes[0].filter - first);
    follow_previous_kernel();
    typename Transform::Outer outer;
#pragma unroll
    for (int j = 0; j < kRadix; ++j) {
      const int tap = j * kThreads + threadIdx.x;
      const float value =
          j * kThreads < kConfig.partition_taps && tap < taps ? line.tap(first + tap) : 0;
      // A NaN in the spectrum sends every output to the direct sum.
      outer[j] = {fabsf(value) < Screen<Layer>::kLargestTap ? value / kSize : nanf(""), 0};
    }
    transform_.forward_outer(outer);
#pragma unroll 1
    for (int round = 0; round < Transform::kRounds; ++round) {
      typename Transform::Inner inner;
      transform_.forward_inner(round, inner);
#pragma unroll
      for (int i = 0; i < 16; ++i)
        spectrum(channel, partition, round)[i * kThreads] = inner[i].conjugate_if(true);
    }
  }

  // The kernel before is make_spectrum(), which lets this one start only once all earlier work is
  // done. So the signal can be read at once, and only the spectrum must be waited for.
  KILN_INLINE void filter() const {
    constexpr Config config = kConfig;
    const Point<int> place =
        unflatten<int>(blockIdx.x, pairs_in_line(shape_, config), shape_.extents.batch, 1);
    const Line<Layer> line(params_.common, shape_, place.at[1], place.outer);
    const i64 first = i64{place.at[0]} * 2 * kOutputs;
    Screen<Layer> screen(
        {line.outputs_from(first, kOutputs), line.outputs_from(first + kOutputs, kOutputs)});
    Masks inputs{~0U, ~0U};
#pragma unroll 1
    for (int attempt = 1;; ++attempt) {
      typename Transform::Outer outer;
      correlate(line, place.outer, first, inputs, screen, outer);
      const auto [trusted, direct] =
          screen.judge(outer[0].re == outer[0].re, attempt == kMostAttempts);
      store(line, first, trusted[0], [&](int j) { return outer[j].re; });
      store(line, first + kOutputs, trusted[1], [&](int j) { return outer[j].im; });
      if ((direct[0] | direct[1]) != 0) {
#pragma unroll 1
        for (int block = 0; block < 2; ++block)
          sum_directly(line, first + block * kOutputs, block == 0 ? direct[0] : direct[1]);
      }
      if (!__syncthreads_or(screen.has_pending())) break;
      inputs = screen.restart();
    }
  }

 private:
  KILN_INLINE Complex* spectrum(i64 channel, int partition, int round) const {
    return static_cast<Complex*>(params_.spectra) +
           (channel * kConfig.partitions + partition) * kSize + round * 16 * kThreads + threadIdx.x;
  }

  // With the block at `first` as the real parts, and the next as the imaginary ones.
  KILN_INLINE void correlate(const Line<Layer>& line, int channel, i64 first, const Masks& inputs,
                             Screen<Layer>& screen, typename Transform::Outer& outer) const {
    typename Transform::Inner acc[kConfig.partitions > 1 ? Transform::kRounds : 1] = {};
#pragma unroll 1
    for (int partition = 0; partition < kConfig.partitions; ++partition) {
      if (partition > 0) __syncthreads();
      const i64 own = first + partition * kConfig.partition_taps + opaque(threadIdx.x);
      line.template read_sources<kThreads, kRadix>(
          own, [&](int j, float value) { outer[j].re = value; }, inputs[0]);
      line.template read_sources<kThreads, kRadix>(
          own + kOutputs, [&](int j, float value) { outer[j].im = value; }, inputs[1]);
      screen.measure(outer);
      transform_.forward_outer(outer, partition == 0);
      if (partition == kConfig.partitions - 1) screen.scan();
      follow_previous_kernel();
#pragma unroll(kConfig.partitions > 1 ? Transform::kRounds : 1)
      for (int round = 0; round < Transform::kRounds; ++round) {
        typename Transform::Inner inner;
        transform_.forward_inner(round, inner);
        const Complex* weights = spectrum(channel, partition, round);
        if constexpr (kConfig.partitions > 1) {
#pragma unroll
          for (int i = 0; i < 16; ++i)
            acc[round][i] = acc[round][i].plus(inner[i], weights[i * kThreads]);
        } else {
#pragma unroll
          for (int i = 0; i < 16; ++i) inner[i] = inner[i] * weights[i * kThreads];
          transform_.inverse_inner(round, inner);
        }
      }
    }
    if constexpr (kConfig.partitions > 1) {
#pragma unroll
      for (int round = 0; round < Transform::kRounds; ++round)
        transform_.inverse_inner(round, acc[round]);
    }
    transform_.inverse_outer(outer);
  }

  // Those of `points` that are outputs of the block at `first`.
  static KILN_INLINE u32 existing(const Line<Layer>& line, i64 first, u32 points) {
    const u32 count = (line.outputs_from(first, kOutputs) + kThreads - 1 - threadIdx.x) / kThreads;
    return count < 32 ? points & ((1U << count) - 1) : points;
  }

  template <class Value>
  static KILN_INLINE void store(const Line<Layer>& line, i64 first, u32 points, Value value) {
    const auto terms = line.terms();
    const i64 own = first + opaque(threadIdx.x);
    points = existing(line, first, points);
#pragma unroll
    for (int j = 0; j < ceil_div(+kOutputs, +kThreads); ++j) {
      if ((points >> j & 1) != 0) line.store(own + j * kThreads, terms(value(j)));
    }
  }

  static KILN_INLINE void sum_directly(const Line<Layer>& line, i64 first, u32 points) {
    for (points = existing(line, first, points); points != 0; points &= points - 1) {
      const i64 index = first + threadIdx.x + (__ffs(points) - 1) * kThreads;
      line.store(index, line.terms()(line.sum(index)));
    }
  }

  const fft::Params& params_;
  const Shape& shape_;
  Transform transform_;
};

template <class Layer>
__global__ void __launch_bounds__(kThreads, Layer::kConfig.resident())
    kernel(const __grid_constant__ fft::Params params) {
  const Shape shape = resolve<Layer>(params.common.extents);
  const OverlapSave<Layer> overlap_save(params, shape);
  if constexpr (Layer::kConfig.makes_spectrum) {
    overlap_save.make_spectrum();
  } else {
    overlap_save.filter();
  }
}

}  // namespace kiln::device::fft
