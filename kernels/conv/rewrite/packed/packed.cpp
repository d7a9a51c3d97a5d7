#include "conv/rewrite/packed/packed.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "conv/problem/layout.h"
#include "conv/problem/refusals.h"

namespace kiln::conv {
namespace {

using device::kAxes, device::Shape, device::Strides;
using device::packed::Cut, device::packed::kProducts, device::packed::kThreads;
using device::packed::kChannel, device::packed::kCopyAxes, device::packed::kOuter,
    device::packed::kTap, device::packed::kWindow;

Packing packing_of(i64 outer, int channels, const i64 (&sizes)[kAxes], const Strides& strides) {
  Packing packing{.outer = static_cast<int>(outer), .channels = channels, .strides = strides};
  for (int axis = 0; axis < kAxes; ++axis) packing.sizes[axis] = static_cast<int>(sizes[axis]);
  return packing;
}

// Returns the copy's innermost axis among those that the part takes for channels.
int arrange(Packing& packing, const Arrangement& arrangement) {
  using Axes = std::vector<int>;
  const Axes channels = arrangement.taps_first ? Axes{kTap, kTap + 1, kTap + 2, kChannel}
                                               : Axes{kChannel, kTap, kTap + 1, kTap + 2};
  const Axes pixels{kWindow, kWindow + 1, kWindow + 2}, outer{kOuter};
  const Along along = arrangement.along;
  const Axes batch{kWindow, kWindow + 1, kWindow + 2, kOuter};
  std::array groups = along == Along::kChannels ? std::array{channels, pixels, outer}
                      : along == Along::kPixels ? std::array{pixels, channels, outer}
                      : along == Along::kBatch  ? std::array{batch, channels, Axes{}}
                                                : std::array{outer, pixels, channels};
  // Neighbouring rows should be neighbours in the tensor.
  if (along == Along::kOuter && packing.strides.channel == 1) std::swap(groups[1], groups[2]);
  int* next = packing.order;
  for (const Axes& axes : groups) next = std::ranges::copy(axes, next).out;
  packing.row_axes = static_cast<int>(groups[0].size());
  packing.flip = arrangement.flip;
  packing.groups = arrangement.groups;
  std::ranges::copy(arrangement.cuts, packing.cuts);
  return channels[0];
}

// How far apart neighbours on one of the copy's axes are in the tensor.
i64 distance(const Packing& packing, int axis) {
  if (axis >= kChannel) return axis == kChannel ? packing.strides.channel : packing.strides.outer;
  const Cut& cut = packing.cuts[axis % kAxes];
  return packing.strides.spatial[axis % kAxes] * (axis < kTap ? cut.step : cut.dilation);
}

// A warp lies along a row if the tensor does, and otherwise takes only `few` threads from each.
int count_lanes(i64 across, bool along_rows, int few) {
  const auto most = static_cast<int>(std::bit_ceil(std::min<device::u64>(across, 32)));
  int lanes = along_rows ? most : std::min(most, few);
  while (lanes > 4 && 8 * round_up<i64>(across, lanes) > 9 * across) lanes /= 2;
  return lanes;
}

int pack_lanes(const Packing& packing, int vector, int element_bytes) {
  const bool along_rows = distance(packing, packing.innermost(0, packing.row_axes)) <=
                          distance(packing, packing.innermost(packing.row_axes, kCopyAxes));
  // With a lane for each byte of an element, those down the rows read a whole sector. It takes
  // two to write one.
  return count_lanes(packing.groups * packing.width / vector, along_rows,
                     std::max(element_bytes, 2));
}

// Each window is a row of the sums, and the L1 serves a warp one line in a clock.
double overlap_add_clocks(const Packing& packing, const DeviceInfo& device) {
  using device::unpack::kOwn;
  double terms = 1;
  for (const Cut& cut : packing.cuts) terms *= cut.overlap();
  if (terms == 1) return 0;
  const bool loads_vectors = packing.stride(kChannel) == 1 && packing.channels % kOwn == 0;
  const double loads = terms * (loads_vectors ? 1 : std::min(packing.channels, kOwn));
  const double windows = std::max(32.0 / packing.lanes / packing.cuts[0].step, 1.0);
  const double lines =
      std::max(windows * std::min(static_cast<double>(packing.stride(kWindow)) / 32, 1.0), 1.0);
  const i64 tiles = ceil_div<i64>(device::unpack::grid_of(packing).tiles(), device.sm_count);
  return static_cast<double>(tiles) * kThreads / 32 * loads * lines;
}

double bytes_of(const Operand& operand) {
  return 1.0 * operand.view.shape[0] * operand.view.shape[1] * size_of(operand.view.type);
}

}  // namespace

Arrangement Arrangement::of(const i64 (&sizes)[kAxes]) {
  Arrangement arrangement;
  for (int axis = 0; axis < kAxes; ++axis)
    arrangement.cuts.at(axis).windows = static_cast<int>(sizes[axis]);
  return arrangement;
}

std::string packing_refusal(const Request& request) {
  const Shape& shape = request.shape;
  if (std::string why = gemm_refusal(request); !why.empty()) return why;
  if (request.runtime_shapes) return "needs sizes that are compiled in";
  const auto& x = shape.extents.x;
  const double most =
      std::max({1.0 * shape.extents.batch * x[0] * x[1] * x[2], 1.0 * shape.y_pixels(),
                1.0 * shape.taps() * shape.groups * std::max(shape.c, shape.k) * kProducts});
  return most > 0x1p30 ? "counts pixels, and a filter's taps and channels, in 30 bits" : "";
}

Packed::Packed(const Request& request, const Restatement& restatement)
    : request_(request),
      restatement_(restatement),
      source_(request.shape.transposed() ? kOfY : kOfX),
      other_(request.is_fprop() ? kOfW : kOfY),
      output_(static_cast<Tensor>(kOfX + kOfW + kOfY - source_ - other_)) {
  if (restatement.x) add_copy(kOfX, *restatement.x);
  if (restatement.w) add_copy(kOfW, *restatement.w);
  if (restatement.y) add_copy(kOfY, *restatement.y);
}

void Packed::add_copy(Tensor tensor, const Arrangement& arrangement) {
  const Shape& shape = request_.shape;
  const device::Extents& extents = shape.extents;
  const i64 taps[] = {shape.axes[0].filter, shape.axes[1].filter, shape.axes[2].filter};
  const int c = shape.groups * shape.c, k = shape.groups * shape.k;
  Packing packing = tensor == kOfX   ? packing_of(extents.batch, c, extents.x, extents.x_strides)
                    : tensor == kOfW ? packing_of(k, shape.c, taps, shape.w_strides)
                                     : packing_of(extents.batch, k, extents.y, extents.y_strides);
  const int channel_axis = arrange(packing, arrangement);

  const bool is_input = tensor != output_, splits = is_input && restatement_.splits;
  const Element& element = request_.element();
  const DataType type = !is_input        ? element.accumulator
                        : splits         ? DataType::kBF16
                        : tensor == kOfW ? element.filter
                                         : element.type;
  // Split-K takes a filter gradient to be dense.
  const auto bytes = static_cast<int>(size_of(type));
  const int multiple = tensor == kOfW && !is_input ? 1 : arrangement.alignment / bytes;
  const i64 width = round_up<i64>(packing.columns() / packing.groups, multiple);
  packing.width = static_cast<int>(width);
  packing.pitch = packing.groups * width;
  const i64 rows = packing.rows();
  if (splits) packing.pitch *= request_.is_fprop() ? kProducts : device::kParts;
  packing.lanes = is_input ? pack_lanes(packing, kVectorBytes / bytes, request_.element_bytes())
                           : count_lanes(ceil_div(packing.channels, device::unpack::kOwn),
                                         packing.strides.channel == 1, 2);

  Copy copy{packing,
            request_.scratch(restatement_.names.at(tensor), type, {rows, packing.pitch}),
            {packing.stride(kOuter), packing.stride(channel_axis)}};
  for (int axis = 0; axis < kAxes; ++axis)
    copy.strides.spatial[axis] = packing.stride(kWindow + axis);
  bytes_ = round_up(bytes_, kWorkspaceAlignment);
  copy.operand.offset += bytes_;
  bytes_ += rows * packing.pitch * bytes;
  copies_.at(tensor) = copy;
}

std::string Packed::refusal() const {
  for (const std::optional<Copy>& copy : copies_) {
    if (copy && bytes_of(copy->operand) > 0x1p32) return "makes copies of up to 4 GiB";
  }
  return workspace_refusal(request_, bytes_);
}

Request Packed::part() const {
  Request part = request_.after_scratch(bytes_);
  Shape& shape = part.shape;
  shape = restatement_.shape;
  const std::array operands{&part.x, &part.w, &part.y};
  const std::array strides{&shape.extents.x_strides, &shape.w_strides, &shape.extents.y_strides};
  for (const Tensor tensor : {kOfX, kOfW, kOfY}) {
    const std::optional<Copy>& copy = copies_.at(tensor);
    if (!copy) continue;
    *strides.at(tensor) = copy->strides;
    if (tensor != output_) *operands.at(tensor) = copy->operand;
  }
  if (copies_.at(source_)) part.prologue.reset();  // the copy has applied it
  if (const std::optional<Copy>& sums = copies_.at(output_)) {
    part.out = sums->operand;
    part.epilogue = {.raw = true};
    part.expression.clear();
    part.z = part.bias = part.scale = std::nullopt;
  }
  if (restatement_.splits) {
    part.type = DataType::kBF16;
    part.promotes = true;
  }
  make_regular(part);
  // TMA wants a stride of whole vectors even for a single tap.
  if (const std::optional<Copy>& w = copies_.at(kOfW); w && shape.taps() == 1)
    std::ranges::fill(shape.w_strides.spatial, w->strides.spatial[0]);
  return part;
}

Steps Packed::pack() const {
  using device::pack::Params;
  const std::optional<Copy>&source = copies_.at(source_), &other = copies_.at(other_);
  if (!source && !other) return {};
  const device::pack::Config config{source ? source->packing : Packing{},
                                    other ? other->packing : Packing{}};
  Request request = request_;
  request.out = (source ? source : other).value().operand;
  request.epilogue = {};
  request.expression.clear();
  request.z = request.bias = request.scale = std::nullopt;
  const int vector = kVectorBytes / static_cast<int>(size_of(request.out.view.type));
  const i64 tiles = device::pack::grid_of(config.source, vector).tiles() +
                    device::pack::grid_of(config.other, vector).tiles();
  Step step = make_step({"pack", "conv/rewrite/packed/pack.cuh", initialiser(config)}, request,
                        {.grid = {tiles}, .block = {kThreads}}, Params{});
  if (source) step.bind(source->operand, offsetof(Params, source_copy));
  if (other) step.bind(other->operand, offsetof(Params, other_copy));
  return {step};
}

Cost Packed::pack_cost() const {
  double bytes = 0;
  for (const Tensor tensor : {source_, other_}) {
    const std::optional<Copy>& copy = copies_.at(tensor);
    const Operand& from = (tensor == kOfX   ? request_.x
                           : tensor == kOfW ? request_.w
                                            : request_.y)
                              .value();
    if (copy)
      bytes += bytes_of(copy->operand) + 1.0 * from.view.shape.product() * request_.element_bytes();
  }
  return bytes == 0 ? Cost{} : Cost{request_.device, {KernelKind::kPack, 0, bytes}};
}

Steps Packed::unpack() const {
  using device::unpack::Params;
  const std::optional<Copy>& sums = copies_.at(output_);
  if (!sums) return {};
  const device::unpack::Config config{
      .sums = sums->packing,
      .stores_vectors = output_vector(request_) >= device::unpack::kOwn,
      .is_split = restatement_.splits,
      .repairs = restatement_.repairs};
  Step step =
      make_step({"unpack", "conv/rewrite/packed/unpack.cuh", initialiser(config)}, request_,
                {.grid = {device::unpack::grid_of(config.sums).tiles()}, .block = {kThreads}},
                Params{{.extents = request_.shape.extents}});
  step.bind(sums->operand, offsetof(Params, sums));
  return {step};
}

Cost Packed::unpack_cost() const {
  const std::optional<Copy>& sums = copies_.at(output_);
  if (!sums) return {};
  const BufferView& out = request_.out.view;
  const double written = 1.0 * out.shape.product() * size_of(out.type);
  // For a channels-first output, a warp reads single sectors of many pixels.
  constexpr double kBySectors = 1.8;
  const bool transposes = request_.is_fprop() && sums->packing.strides.channel != 1 &&
                          sums->packing.channels >= kFewChannels;
  const double read = bytes_of(sums->operand) * (transposes ? kBySectors : 1);
  const double clocks = overlap_add_clocks(sums->packing, request_.device);
  return {request_.device, {KernelKind::kUnpack, clocks, read + written * (request_.z ? 2 : 1)}};
}

}  // namespace kiln::conv
