#include <fmt/format.h>

#include <algorithm>

#include "conv/launch/tensor_maps.h"
#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"
#include "conv/rewrite/packed/packed.h"

// A long stride, folded into the channels. Neighbouring pixels of x become channels of one pixel,
// and the filter's taps go with them, which leaves a layer of stride 1.
//
//   folded     takes a stride's worth of pixels, so the copy is as large as x. A filter of 1024
//              taps at stride 256 becomes one of 4 taps, on 256 times the channels.
//   unrolled   takes a whole window, which leaves a matrix product. In the data gradient, an
//              overlap-add follows it.
//
// No kernel gathers single bytes, so an 8-bit stem takes one of these at any stride.
namespace kiln::conv {
namespace {

using device::kAxes, device::Shape;

bool can_fold(const device::Axis& a) { return a.dilation == 1 && a.filter > a.stride; }

bool is_8_bit_stem(const Request& request) {
  const Shape& shape = request.shape;
  return request.is_8_bit() && !shape.transposed() && shape.c < kFewChannels && shape.taps() > 1;
}

// Whether a row of the folded filter becomes a single tap.
bool joins_rows(const Request& request) {
  constexpr int kMostTaps = 1 << 10;
  const device::Axis& across = request.shape.axes[0];
  return is_8_bit_stem(request) && can_fold(across) && across.filter <= kMostTaps;
}

// The pixels under a row of taps lie end to end in the copy, so they can be the channels of one
// pixel, which overlaps its neighbours. Both copies fill their pixels up with zeros.
void join_rows(Shape& shape) {
  shape.c = round_up(shape.c, kVectorBytes) * std::exchange(shape.axes[0].filter, 1);
  shape.extents.x[0] = shape.extents.y[0];
}

// At stride 2 the kernels do well enough alone, unless a data gradient has too few channels to fill
// an MMA.
std::string stride_refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (std::string why = packing_refusal(request); !why.empty()) return why;
  if (shape.groups != 1) return fmt::format("needs one group, not {}", shape.groups);
  if (is_8_bit_stem(request)) return {};
  const int stride = std::ranges::max(shape.axes, {}, &device::Axis::stride).stride;
  if (stride > 2 || (stride == 2 && shape.transposed() && shape.c < kFewChannels)) return {};
  return "needs a stride over 2, or of 2 in the data gradient of a few channels";
}

std::string folding_refusal(const Request& request) {
  if (std::string why = stride_refusal(request); !why.empty()) return why;
  const auto folds = [](const device::Axis& a) { return a.stride > 1 && can_fold(a); };
  return joins_rows(request) || std::ranges::any_of(request.shape.axes, folds)
             ? ""
             : "needs a filter that is longer than its stride, and has no dilation";
}

// Whether the part can take dy as it lies.
bool suits(const Request& request, const Shape& shape, Along along) {
  // With few products for each of its elements, a copy for TMA would cost more than it saves.
  constexpr int kFewProducts = 256;
  const device::Strides& strides = shape.extents.y_strides;
  if (!tensor_type_refusal(request).empty()) return true;
  if (strides.spatial[0] == 1 && shape.transposed() && shape.taps() * shape.c < kFewProducts)
    return true;
  if (along == Along::kPixels)
    return hopper::planes_refusal(request, hopper::Activations::y(shape)).empty();
  return channel_vector(request, strides, shape.k, request.type) * request.element_bytes() ==
         kVectorBytes;
}

// Whether a channels-first filter already is the matrix that unrolled windows meet.
bool is_matrix(const Request& request) {
  const Shape& shape = request.shape;
  if (!has_contiguous_nchw_filter(shape) || shape.flip || shape.taps() == 1) return false;
  if (!request.is_fprop()) return true;
  return shape.w_strides.outer * request.element_bytes() % kVectorBytes == 0 &&
         (!shape.transposed() || request.element().transposes);
}

// At short strides, unrolling spares few pixels a copy of their larger filter. It also fills the
// MMAs of a data gradient of a few channels, and takes a TF32 filter gradient to wgmma.
std::string unrolling_refusal(const Request& request) {
  const Shape& shape = request.shape;
  std::string why = stride_refusal(request);
  if (why.empty() || shape.groups != 1 || !packing_refusal(request).empty()) return why;
  if (shape.transposed() && shape.c < kFewChannels && shape.taps() > 1) return {};
  // Where most phases have no tap, one pass writes their zeros and the results together.
  if (count_phases(shape) > shape.taps() && shape.extents.x_strides.channel != 1) return {};
  if (is_matrix(request) && shape.y_pixels() <= 2 * i64{shape.k}) return {};
  return !request.is_fprop() && request.tf32 && request.x->id != kWorkspace ? "" : why;
}

template <bool kUnrolls>
Restatement fold(const Request& request) {
  const Shape& original = request.shape;
  // A folded layer may be unrolled, and a launch tells its buffers apart by name.
  using Names = decltype(Restatement::names);
  Restatement result{.names = kUnrolls ? Names{"unrolled x", "unrolled w", "y of unrolled x"}
                                       : Names{"x by strides", "w by strides", "y of x by strides"},
                     .shape = original};
  Shape& shape = result.shape;
  Arrangement x = Arrangement::of(original.extents.x), w, y = Arrangement::of(original.extents.y);
  const bool joins = !kUnrolls && joins_rows(request);
  bool adds_taps = false;
  for (int axis = 0; axis < kAxes; ++axis) {
    const device::Axis& a = original.axes[axis];
    w.cuts.at(axis).windows = a.filter;
    if (!kUnrolls && a.stride == 1 && !(joins && axis == 0)) continue;
    const int taken = !kUnrolls && can_fold(a) ? a.stride : a.filter;
    const int taps = ceil_div(a.filter, taken);
    const int windows = static_cast<int>(original.extents.y[axis]) + taps - 1;
    x.cuts.at(axis) = {windows, a.stride, taken, a.dilation, a.pad};
    w.cuts.at(axis) = {taps, taken, taken};
    shape.axes[axis] = {.filter = taps};
    shape.extents.x[axis] = windows;
    shape.c *= taken;
    adds_taps |= a.filter % taken != 0;
  }
  if (joins) join_rows(shape);
  w.flip = std::exchange(shape.flip, false);
  x.taps_first = w.taps_first = original.extents.x_strides.channel != 1 || original.c == 1;
  // wgmma can't transpose TF32, so each input has the reduction's axis along its rows.
  if (shape.transposed()) w.along = Along::kOuter;
  if (!request.is_fprop() && request.tf32) x.along = y.along = Along::kPixels;

  // The zeros that fill the filter up meet pixels outside an output's window, which in i8
  // can't be NaNs.
  result.repairs = adds_taps && request.is_fprop() && request.type != DataType::kI8;
  result.x = x;
  if (kUnrolls && x.taps_first && is_matrix(request)) {
    shape.w_strides.channel = 1;
  } else {
    result.w = w;
  }
  if (shape.pass == device::Pass::kForward ? result.repairs : !suits(request, shape, y.along))
    result.y = y;
  return result;
}

}  // namespace

extern constexpr Rewrite kFolded = packed_rewrite<folding_refusal, fold<false>>("folded", true);
extern constexpr Rewrite kUnrolled =
    packed_rewrite<unrolling_refusal, fold<true>>("unrolled", false);

}  // namespace kiln::conv
