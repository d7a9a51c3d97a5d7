#pragma once

#include <algorithm>
#include <array>

#include "conv/rewrite/rewrite.h"

// Everything that selection can choose from. Of two equal estimates, the one listed first wins.
namespace kiln::conv {

extern const Algorithm kHalo, kIm2col, kWgrad, kNarrow, kPlanar, kPlanarWgrad, kPicked, kTurned,
    kPointwise, kPointwiseWgrad, kMma, kSplitMma, kFma, kWindow, kFft, kDepthwise, kBanded,
    kBiasSum, kMatvec, kDirect;
extern const Rewrite kMatmul, kPatch, kStacked, kSwapped, kToNhwc, kFolded, kUnrolled, kSplit,
    kWidened, kUnfused, kUpsampled, kSourcePass, kGathered, kNormPass, kStatisticsPass,
    kDerivativePass, kNormBackwardPass;

inline constexpr std::array kKernelAlgorithms = {
    &kHalo,   &kIm2col,    &kWgrad,          &kNarrow,  &kPlanar,   &kPlanarWgrad, &kPicked,
    &kTurned, &kPointwise, &kPointwiseWgrad, &kMma,     &kSplitMma, &kFma,         &kWindow,
    &kFft,    &kDepthwise, &kBanded,         &kBiasSum, &kMatvec,   &kDirect};
inline constexpr std::array kRewrites = {
    &kMatmul,   &kPatch,    &kStacked,        &kSwapped,        &kToNhwc,          &kFolded,
    &kUnrolled, &kSplit,    &kWidened,        &kUnfused,        &kUpsampled,       &kSourcePass,
    &kGathered, &kNormPass, &kStatisticsPass, &kDerivativePass, &kNormBackwardPass};

// To the caller, both are algorithms.
inline constexpr auto kAlgorithms = [] {
  std::array<const Algorithm*, kKernelAlgorithms.size() + kRewrites.size()> all{};
  auto next = std::ranges::copy(kKernelAlgorithms, all.begin()).out;
  for (const Rewrite* rewrite : kRewrites) *next++ = &rewrite->algorithm;
  return all;
}();

}  // namespace kiln::conv
