#include <fmt/format.h>

#include "conv/launch/tensor_maps.h"
#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"
#include "conv/rewrite/packed/packed.h"

// The same layer on channels-last copies of the inputs that TMA can't read: those that are
// channels-first, or whose channels don't fill whole vectors. The copies pay where pixels are few,
// since the TMA kernels can split a reduction, and where each value is used many times.
namespace kiln::conv {
namespace {

using device::kAxes, device::Shape;

bool tma_reads(const Request& request, const device::Strides& strides) {
  return channel_vector(request, strides, 0, request.type) * request.element_bytes() ==
         kVectorBytes;
}

// A copy leaves out the pixels that a filter of one tap steps over.
Arrangement subsampled(Shape& shape) {
  Arrangement x = Arrangement::of(shape.extents.x);
  for (int axis = 0; axis < kAxes; ++axis) {
    device::Axis& a = shape.axes[axis];
    if (a.filter > 1) continue;
    shape.extents.x[axis] = shape.extents.y[axis];
    x.cuts.at(axis) = {
        .windows = static_cast<int>(shape.extents.y[axis]), .step = a.stride, .pad = a.pad};
    a = {};
  }
  return x;
}

// Each phase of a strided data gradient would store single elements, far apart in time. That costs
// more than a pass over the sums once the L2 can't keep the sectors until they are whole. The
// kernel for up to 128 channels puts whole rows together itself.
bool scatters_phases(const Request& request) {
  constexpr i64 kLargeOutput = 1 << 22, kThin = 128;
  const Shape& shape = request.shape;
  return shape.transposed() && shape.axes[0].stride > 1 && shape.extents.x_strides.channel != 1 &&
         std::min(shape.c, shape.k) > kThin && request.out.view.shape.product() >= kLargeOutput;
}

// For `im2col`, which alone runs groups on wgmma. Narrower ones would leave its rows empty.
bool pads_groups(const Request& request) {
  constexpr int kWide = 64;
  const Shape& shape = request.shape;
  return request.is_fprop() && shape.groups > 1 && shape.source_channels() > kWide &&
         !fills_mmas(request) && sm90_refusal(request).empty() &&
         tensor_type_refusal(request).empty();
}

void pad_groups(Restatement& copies, const Request& request) {
  Shape& shape = copies.shape;
  Arrangement &source = (shape.transposed() ? copies.y : copies.x).value(), &w = copies.w.value();
  source.alignment = w.alignment = kMmaDepthBytes;
  source.groups = shape.groups;
  if (shape.transposed()) w.groups = shape.groups;
  (shape.transposed() ? shape.k : shape.c) =
      round_up(shape.source_channels(), kMmaDepthBytes / request.element_bytes());
}

Restatement as_nhwc(const Request& request) {
  // Below this, scattering a filter gradient costs less than another launch.
  constexpr i64 kLargeFilter = 1 << 19;
  const Shape& shape = request.shape;
  Restatement result{.names = {"x as NHWC", "w as NHWC", "dy as NHWC"}, .shape = shape};
  const bool pads = pads_groups(request);
  if (!shape.transposed() && (pads || !tma_reads(request, shape.extents.x_strides)))
    result.x = subsampled(result.shape);
  if (scatters_phases(request)) result.x = Arrangement::of(shape.extents.x);
  if (shape.pass != device::Pass::kForward &&
      (pads || !tma_reads(request, shape.extents.y_strides)))
    result.y = Arrangement::of(shape.extents.y);

  const bool moves_filter =
      request.is_fprop()
          ? pads || hopper::FilterRoute(request).repacked
          : shape.w_strides.channel != 1 && request.out.view.shape.product() >= kLargeFilter;
  if (!moves_filter) return result;
  const i64 taps[] = {shape.axes[0].filter, shape.axes[1].filter, shape.axes[2].filter};
  result.w = Arrangement::of(taps);
  if (shape.transposed()) result.w->along = Along::kOuter;
  if (pads) pad_groups(result, request);
  return result;
}

// Strict f32 has no TMA kernel, but `split_mma` too gains by gathering its taps as vectors.
std::string type_refusal(const Request& request) {
  if (request.type != DataType::kF32 || request.tf32) return tensor_type_refusal(request);
  const Shape& shape = request.shape;
  const bool has_vectors = shape.source_channels() * request.element_bytes() % kVectorBytes == 0;
  return has_vectors && shape.taps() > 1
             ? ""
             : "in strict f32, needs several taps and a multiple of 4 channels in a group";
}

std::string refusal(const Request& request) {
  const Shape& shape = request.shape;
  // mma loads single bytes so slowly that it too gains by the copies.
  const auto arch_refusal = request.is_8_bit() ? sm80_refusal : sm90_refusal;
  if (std::string why = arch_refusal(request); !why.empty()) return why;
  if (std::string why = packing_refusal(request); !why.empty()) return why;
  if (std::string why = type_refusal(request); !why.empty()) return why;
  if (!request.aligned) return "needs tensors aligned to 16 bytes";
  if (shape.source_channels() < kFewChannels)
    return fmt::format("needs {} channels or more in a group", kFewChannels);
  const Restatement copies = as_nhwc(request);
  // A filter of one channel needs repacking even after a copy, so it is copied only once.
  const bool copies_filter = copies.w && request.is_fprop() && request.w->id != kWorkspace;
  return copies.x || copies.y || copies_filter ? "" : "TMA reads the inputs as they lie";
}

}  // namespace

extern constexpr Rewrite kToNhwc = packed_rewrite<refusal, as_nhwc>("to_nhwc", false);

}  // namespace kiln::conv
