#include "conv/launch/split_k.h"

#include "conv/cost/model.h"
#include "conv/launch/filter_copy.h"
#include "conv/problem/layout.h"

namespace kiln::conv {
namespace {

using device::Shape;

constexpr int kThreads = 256;

// A contiguous channels-first filter, as one with a single tap.
Shape with_taps_as_channels(Shape shape) {
  shape.c *= static_cast<int>(shape.taps());
  for (device::Axis& axis : shape.axes) axis = {};
  shape.w_strides = shape.extents.z_strides = packed_filter(shape, shape.c);
  return shape;
}

}  // namespace

SplitK::SplitK(const Request& request, i64 wanted, Order order)
    : request_(request),
      keeps_order_(order == Order::kFilters && has_contiguous_nchw_filter(request.shape)),
      elements_(request.out.view.shape.product()),
      slice_bytes_(elements_ * size_of(request.element().accumulator)) {
  const std::size_t room =
      request.workspace_limit - std::min(request.workspace_limit, kWorkspaceAlignment);
  const bool indexable = elements_ <= 1 << 30;
  count_ = indexable ? static_cast<int>(std::min<std::size_t>(wanted, room / slice_bytes_)) : 0;
  // Changing sizes keep to the same two kernels, even where one slice makes the second idle.
  if (count_ == 1 && !request.runtime_shapes) count_ = 0;
}

Cost SplitK::cost() const {
  if (!uses_workspace()) return {};
  return {request_.device, {KernelKind::kSplitKReduce, 0, static_cast<double>(workspace())}};
}

Operand SplitK::partial_sums() const {
  return request_.scratch("partial sums", request_.element().accumulator, {count_, elements_});
}

Request SplitK::request() const {
  Request partial = request_;
  if (!uses_workspace()) return partial;
  partial.out = partial_sums();
  partial.epilogue = {.raw = true};
  if (keeps_order_) return partial;
  partial.shape.w_strides = partial.shape.extents.z_strides =
      packed_filter(partial.shape, partial.shape.c);
  return partial;
}

device::Params SplitK::params() const {
  return {.extents = request().shape.extents,
          .slice_stride = uses_workspace() ? elements_ : 0,
          .slices = count()};
}

Steps SplitK::finish(Step first) const {
  if (!uses_workspace()) return {std::move(first)};
  Shape shape = keeps_order_ ? with_taps_as_channels(request_.shape) : request_.shape;
  if (shape.pass == device::Pass::kBackwardBias)
    shape = {.c = shape.k, .w_strides = {.channel = 1}};
  Request sum = filter_request(request_, shape, partial_sums(), request_.out);
  sum.epilogue = request_.epilogue;

  device::split_k::Config config{
      .vector = std::min(output_vector(sum), kVectorBytes / sum.element_bytes()),
      .from = packed_filter(shape, shape.c)};
  // A small filter has many slices, and needs threads across them to fill the GPU.
  const i64 enough = i64{request_.device.sm_count} * 2 * kThreads;
  while (config.width > 8 && elements_ / config.vector * config.height < enough) {
    config.width /= 2;
    config.height *= 2;
  }
  return {std::move(first),
          reduce_step(sum, config, {.slice_stride = elements_, .slices = count_})};
}

SplitK WgradWork::slices(const Request& request, int waves) const {
  return {request, std::clamp<i64>(i64{waves} * request.device.sm_count / shares, 1, steps),
          SplitK::Order::kFilters};
}

std::vector<int> WgradWork::waves(const Request& request) const {
  std::vector<int> all{1};
  for (const int more : {2, 3}) {
    if (slices(request, more).count() > slices(request, all.back()).count()) all.push_back(more);
  }
  return all;
}

}  // namespace kiln::conv
