#pragma once

#include "conv/fft/transform.cuh"
#include "device/line.cuh"

// Long 1-D filters by overlap-save. One launch transforms the filter. In the next, each CTA takes
// two blocks of the signal, as the real and imaginary parts of one transform, multiplies by the
// filter's spectrum and transforms back, all on the chip. A filter longer than half a block is cut
// into partitions, whose products add up in the frequency domain.
namespace kiln::device::fft {

template <class Layer>
class OverlapSave {
  static constexpr Config kConfig = Layer::kConfig;
  static constexpr int kRadix = kConfig.radix;
  static constexpr int kSize = kConfig.size();
  static constexpr int kOutputs = kConfig.outputs();
  using Transform = BlockTransform<kRadix>;

  struct Block {
    Line<Layer> line;
    i64 first;  // of its outputs
    bool exists;
  };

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
      outer[j] = {
          j * kThreads < kConfig.partition_taps && tap < taps ? line.tap(first + tap) / kSize : 0,
          0};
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
    const u32 pairs = ceil_div<i64>(count_blocks(shape_, config), 2);
    const int channel = blockIdx.x / pairs;
    const Block real = block(channel, blockIdx.x % pairs * 2),
                imaginary = block(channel, blockIdx.x % pairs * 2 + 1);

    typename Transform::Inner sums[kConfig.partitions > 1 ? Transform::kRounds : 1] = {};
#pragma unroll 1
    for (int partition = 0; partition < kConfig.partitions; ++partition) {
      if (partition > 0) __syncthreads();
      transform_signal(real, imaginary, partition * kConfig.partition_taps);
      follow_previous_kernel();
#pragma unroll(kConfig.partitions > 1 ? Transform::kRounds : 1)
      for (int round = 0; round < Transform::kRounds; ++round) {
        typename Transform::Inner inner;
        transform_.forward_inner(round, inner);
        const Complex* weights = spectrum(channel, partition, round);
        if constexpr (kConfig.partitions > 1) {
#pragma unroll
          for (int i = 0; i < 16; ++i)
            sums[round][i] = sums[round][i].plus(inner[i], weights[i * kThreads]);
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
        transform_.inverse_inner(round, sums[round]);
    }

    typename Transform::Outer outer;
    transform_.inverse_outer(outer);
    store(real, [&](int j) { return outer[j].re; });
    if (imaginary.exists) store(imaginary, [&](int j) { return outer[j].im; });
  }

 private:
  KILN_INLINE Complex* spectrum(i64 channel, int partition, int round) const {
    return static_cast<Complex*>(params_.spectra) +
           (channel * kConfig.partitions + partition) * kSize + round * 16 * kThreads + threadIdx.x;
  }

  // The last pair's second block may not exist. It repeats the first, and isn't stored.
  KILN_INLINE Block block(int channel, u32 index) const {
    const u32 in_image = ceil_div<i64>(shape_.dest_size(0), +kOutputs);
    const bool exists = index < shape_.extents.batch * in_image;
    if (!exists) --index;
    return {{params_.common, shape_, static_cast<int>(index / in_image), channel},
            i64{index % in_image} * kOutputs,
            exists};
  }

  KILN_INLINE void transform_signal(const Block& real, const Block& imaginary, int shift) const {
    typename Transform::Outer outer;
    real.line.template read_sources<kThreads, kRadix>(
        real.first + shift + threadIdx.x, [&](int j, float value) { outer[j].re = value; });
    imaginary.line.template read_sources<kThreads, kRadix>(
        imaginary.first + shift + threadIdx.x, [&](int j, float value) { outer[j].im = value; });
    transform_.forward_outer(outer);
  }

  template <class Value>
  static KILN_INLINE void store(const Block& block, Value value) {
    const auto terms = block.line.terms();
    const int count = block.line.outputs_from(block.first, kOutputs);
#pragma unroll
    for (int j = 0; j < ceil_div(+kOutputs, +kThreads); ++j) {
      const int index = j * kThreads + threadIdx.x;
      if (index < count)
        block.line.store(block.first + threadIdx.x + j * kThreads, terms(value(j)));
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
