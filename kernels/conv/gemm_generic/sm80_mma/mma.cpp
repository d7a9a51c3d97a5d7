#include "conv/gemm_generic/tiling.h"

#include "conv/cost/rates.h"
#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"

namespace kiln::conv {
namespace {

constexpr tiled::Tile kTiles[] = {
    {256, 128, 128, 64, 64, 1}, {128, 256, 128, 64, 64, 1},  {192, 128, 128, 48, 64, 1},
    {96, 256, 128, 48, 64, 1},  {96, 128, 128, 48, 64, 2},   {96, 128, 128, 48, 32, 1},
    {192, 64, 128, 48, 64, 2},  {112, 128, 128, 112, 32, 2}, {128, 128, 128, 64, 64, 2},
    {128, 128, 64, 64, 64, 2},  {128, 128, 128, 64, 32, 1},  {128, 128, 64, 64, 32, 1},
    {256, 64, 128, 64, 64, 2},  {128, 64, 128, 64, 32, 3},   {128, 64, 64, 64, 32, 3},
    {64, 128, 128, 32, 64, 3},  {128, 64, 64, 32, 32, 2},    {64, 64, 128, 32, 32, 4},
    {64, 64, 64, 32, 32, 3},    {128, 16, 32, 32, 16, 4},    {128, 32, 64, 32, 32, 4},
    {32, 32, 64, 16, 16, 4},
};

double macs_per_clock(const Request& request) {
  // For sm_90 and sm_100, ptxas makes conversions, two f16 MMAs and additions of one in fp8.
  constexpr double kWhenConverted = 0.8;
  const int major = request.device.arch.major;
  const bool converts = request.element().filter == DataType::kE4M3 && (major == 9 || major == 10);
  return rates_of(request.device).mma_macs_per_clock *
         (converts ? kWhenConverted : 2.0 / request.element_bytes());
}

std::vector<Variant> variants(const Request& request) {
  // The count of work takes each tap's loads for whole lines. Short runs of channels are slower.
  const device::Shape& shape = request.shape;
  const bool has_short_runs =
      shape.groups > 1 || shape.source_strides().channel != 1 || shape.source_channels() < 16;
  const KernelKind kind = has_short_runs && !is_pointwise(shape) ? KernelKind::kGenericGemmShortRuns
                                                                 : KernelKind::kGenericGemm;
  return tiled::variants(request, {"mma", "conv/gemm_generic/sm80_mma/kernel.cuh", kTiles, true,
                                   macs_per_clock(request), kind});
}

// A stage has accumulators of its own, so a warp's tile is at most half as large.
constexpr tiled::Tile kSplitTiles[] = {
    {128, 128, 128, 64, 32, 1}, {128, 64, 128, 64, 32, 2}, {128, 64, 64, 64, 32, 2},
    {64, 128, 128, 32, 64, 2},  {128, 64, 128, 32, 32, 1}, {64, 64, 128, 32, 32, 3},
    {64, 64, 64, 32, 32, 3},    {128, 32, 64, 32, 32, 3},  {128, 16, 64, 32, 16, 3},
    {64, 32, 128, 32, 16, 4},   {32, 32, 128, 16, 16, 4},
};

std::string split_refusal(const Request& request) {
  if (std::string why = sm80_refusal(request); !why.empty()) return why;
  if (request.type != DataType::kF32 || request.tf32) return "serves strict f32";
  return gemm_refusal(request);
}

std::vector<Variant> split_variants(const Request& request) {
  constexpr int kMmasForEachTerm = 6;  // three in TF32, each as long as two in 16 bits
  const double rate = rates_of(request.device).mma_macs_per_clock / kMmasForEachTerm;
  std::vector<Variant> all =
      tiled::variants(request, {"split_mma", "conv/gemm_generic/sm80_mma/split.cuh", kSplitTiles,
                                true, rate, KernelKind::kSplitMma});
  for (Variant& variant : all) variant.repairs = true;
  return all;
}

}  // namespace

extern const Algorithm kMma{.name = "mma",
                            .serves = Serves::kBoth,
                            .uses_tensor_cores = true,
                            .takes_any_strides = true,
                            .takes_8_bit = true,
                            .quantizes = true,
                            .refusal = sm80_gemm_refusal,
                            .variants = variants};
extern const Algorithm kSplitMma{.name = "split_mma",
                                 .uses_tensor_cores = true,
                                 .takes_any_strides = true,
                                 .refusal = split_refusal,
                                 .variants = split_variants};

}  // namespace kiln::conv
