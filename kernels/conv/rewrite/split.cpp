#include <fmt/format.h>

#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"
#include "conv/rewrite/packed/packed.h"

// Strict f32 on the tensor cores. Each value is exactly the sum of three bf16 parts, whose products
// are exact too. The six that reach f32's last bit make a bf16 layer with a reduction six times as
// long, and that is still about twice as fast as f32 on ordinary cores. A filter gradient's kernel
// pairs the parts itself, so it keeps its shape.
namespace kiln::conv {
namespace {

using device::Shape;
using device::packed::kProducts;

std::string refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (std::string why = sm90_refusal(request); !why.empty()) return why;
  if (request.type != DataType::kF32 || request.tf32) return "serves strict f32";
  if (std::string why = packing_refusal(request); !why.empty()) return why;
  if (shape.c < kFewChannels || shape.k < kFewChannels)
    return fmt::format("needs {} channels or more in a group", kFewChannels);
  return {};
}

Restatement split(const Request& request) {
  const Shape& shape = request.shape;
  const i64 taps[] = {shape.axes[0].filter, shape.axes[1].filter, shape.axes[2].filter};
  Restatement result{.names = {"split x", "split w", "split y"},
                     .x = Arrangement::of(shape.extents.x),
                     .w = Arrangement::of(taps),
                     .y = Arrangement::of(shape.extents.y),
                     .shape = shape,
                     .splits = true,
                     .repairs = true};
  if (shape.transposed()) {
    result.w->along = Along::kOuter;
    result.w->groups = shape.groups;
  } else {
    result.x->groups = shape.groups;
  }
  if (shape.pass != device::Pass::kForward) result.y->groups = shape.groups;
  if (request.is_fprop()) {
    constexpr int kVector = kVectorBytes / sizeof(device::BFloat16);
    (shape.transposed() ? result.shape.k : result.shape.c) =
        kProducts * round_up(shape.source_channels(), kVector);
  }
  return result;
}

}  // namespace

extern constexpr Rewrite kSplit = packed_rewrite<refusal, split>("split", true);

}  // namespace kiln::conv
