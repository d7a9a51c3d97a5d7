#include "pytorch/layers.h"

#include <fmt/format.h>

namespace kiln::pytorch {
namespace {

// A layer's first few sizes get a plan each. The next must be called kHotCalls times, and each one
// after that twice as often, so compiles grow with the logarithm of the calls.
constexpr int kFreeSizes = 3;
constexpr std::uint64_t kHotCalls = 8;

// A configuration for a few pixels splits the sum, and would crawl through many.
constexpr std::int64_t kLargePixels = 8192;

constexpr std::size_t kMaxLayers = 4096;
constexpr std::size_t kMaxColdSizes = 16384;

// The problem without what may change from call to call.
conv::Problem outline(conv::Problem problem) {
  const auto blur = [](conv::Tensor& tensor) {
    if (tensor.shape.empty()) return;
    const bool channels_last = !tensor.strides.empty() && tensor.strides[1] == 1;
    const std::int64_t channels = tensor.shape[1];
    tensor.shape = tensor.strides = Dims::filled(tensor.shape.size(), 0);
    tensor.shape[1] = channels;
    tensor.strides[1] = channels_last ? 1 : 0;
  };
  blur(problem.x);
  blur(problem.y);
  if (problem.epilogue.residual) blur(*problem.epilogue.residual);
  if (auto& second = problem.second) {
    blur(second->y);
    if (second->epilogue.residual) blur(*second->epilogue.residual);
  }
  return problem;
}

bool is_large(const conv::Problem& problem) {
  return problem.y.shape.product() >= kLargePixels * problem.y.shape[1];
}

bool deserves_own_plan(const Size& size) {
  const int earned = size.layer->own_plans - kFreeSizes;
  return earned < 0 || (size.calls >> std::min(earned, 63)) >= kHotCalls;
}

std::shared_ptr<Slot> new_slot(const Call& call, const DeviceInfo& gpu, bool runtime_shapes) {
  return std::make_shared<Slot>(PlanSpec{call.problem, gpu, runtime_shapes,
                                         call.switches.deterministic, call.switches.benchmark},
                                call.device.index);
}

std::string describe_epilogue(const conv::Epilogue& epilogue) {
  std::string text;
  if (epilogue.scale) text += " scale";
  if (epilogue.bias) text += " bias";
  if (epilogue.residual && !epilogue.residual_after_activation) text += " residual";
  if (epilogue.activation != conv::Activation::kIdentity)
    text += fmt::format(" {}", to_string(epilogue.activation));
  if (epilogue.residual_after_activation) text += " residual";
  return text;
}

}  // namespace

std::size_t LayerTable::Compare::operator()(KeyView key) const {
  const conv::Problem& problem = key.problem;
  auto hash = static_cast<std::size_t>(problem.pass);
  for (const Dims* dims : {&problem.x.shape, &problem.x.strides, &problem.w.shape, &problem.y.shape,
                           &problem.y.strides}) {
    for (const std::int64_t value : *dims) hash = hash * 1000003 + static_cast<std::size_t>(value);
  }
  return hash;
}

bool LayerTable::Compare::operator()(KeyView a, KeyView b) const {
  return a.setting == b.setting && a.problem == b.problem;
}

std::shared_ptr<Size> LayerTable::add(const conv::Problem& problem, Setting setting) {
  Key key{outline(problem), setting};
  if (layers_.size() == kMaxLayers && !layers_.contains(key))
    return std::make_shared<Size>(problem, nullptr);
  auto size = std::make_shared<Size>(problem, &layers_[key]);
  if (++cold_added_ > kMaxColdSizes) {
    // A deterministic plan follows from its problem, so nothing is lost with it.
    std::erase_if(sizes_, [](const auto& entry) {
      return !entry.second->own || entry.first.setting.deterministic;
    });
    std::erase_if(slots_, [](const auto& slot) { return slot.expired(); });
    cold_added_ = 0;
  }
  key.problem = problem;
  sizes_.emplace(std::move(key), size);
  return size;
}

std::shared_ptr<Size> LayerTable::find_or_add(const Call& call, const DeviceInfo& gpu) {
  const Setting setting{call.device.index, gpu.sm_count, gpu.cluster_limit,
                        call.switches.deterministic};
  const auto found = sizes_.find(KeyView(call.problem, setting));
  return found != sizes_.end() ? found->second : add(call.problem, setting);
}

void LayerTable::give_slot(Size& size, const Call& call, const DeviceInfo& gpu, bool own,
                           bool waits) {
  if (size.own) return;
  if (size.layer == nullptr) {
    if (waits) size.own = new_slot(call, gpu, true);
  } else if (call.switches.deterministic) {
    // The bits may not depend on what ran before, so each size gets the configuration that the cost
    // model gives it. With run-time shapes, all sizes of one configuration share a kernel.
    slots_.push_back(size.own = new_slot(call, gpu, true));
  } else if (own || deserves_own_plan(size)) {
    slots_.push_back(size.own = new_slot(call, gpu, false));
    ++size.layer->own_plans;
  } else if (!size.general) {
    std::shared_ptr<Slot>& general = size.layer->general[is_large(call.problem) ? 1 : 0];
    if (!general) slots_.push_back(general = new_slot(call, gpu, true));
    size.general = general;
  }
}

std::shared_ptr<Size> LayerTable::visit(const Call& call, const DeviceInfo& gpu, bool capturing,
                                        bool waits) {
  std::shared_ptr<Size> size = find_or_add(call, gpu);
  ++size->calls;
  const bool varies = size->layer != nullptr && size->layer->sizes_vary;
  give_slot(*size, call, gpu, capturing && !varies, waits);
  return size;
}

std::shared_ptr<Size> LayerTable::expect(const Call& call, const DeviceInfo& gpu, bool sizes_vary) {
  std::shared_ptr<Size> size = find_or_add(call, gpu);
  if (Layer* layer = size->layer; layer != nullptr && sizes_vary) {
    layer->sizes_vary = true;
    layer->own_plans = std::max(layer->own_plans, kFreeSizes);
  }
  give_slot(*size, call, gpu, !sizes_vary, false);
  return size;
}

std::vector<std::shared_ptr<Size>> LayerTable::sizes() const {
  std::vector<std::shared_ptr<Size>> all;
  all.reserve(sizes_.size());
  for (const auto& [key, size] : sizes_) all.push_back(size);
  return all;
}

std::vector<std::shared_ptr<Slot>> LayerTable::slots() const {
  std::vector<std::shared_ptr<Slot>> all;
  for (const std::weak_ptr<Slot>& weak : slots_) {
    if (auto slot = weak.lock()) all.push_back(std::move(slot));
  }
  return all;
}

std::string describe_layer(const conv::Problem& problem) {
  const conv::Tensor& input = problem.pass == conv::Pass::kForward ? problem.x : problem.y;
  const bool tf32 = problem.math == conv::MathMode::kAllowTf32;
  std::string text = fmt::format(
      "{}{} {}", to_string(input.type), tf32 ? "/tf32" : "",
      problem.w.shape.empty() ? std::to_string(input.shape[1]) : to_string(problem.w.shape));
  if (input.shape[1] > 1 && input.strides[1] == 1) text += " channels-last";
  const auto add = [&](std::string_view name, const Dims& values, std::int64_t usual) {
    if (std::ranges::any_of(values, [&](std::int64_t value) { return value != usual; }))
      text += fmt::format(" {} {}", name, to_string(values));
  };
  const conv::Window& window = problem.window;
  add("stride", window.stride, 1);
  add("pad", window.pad_low, 0);
  if (window.pad_high != window.pad_low) add("pad_high", window.pad_high, -1);
  add("dilation", window.dilation, 1);
  add("groups", {window.groups}, 1);
  add("upsample", window.upsample, 1);
  if (window.padding != conv::Padding::kZeros)
    text += fmt::format(" {}", to_string(window.padding));
  if (problem.prologue) text += " prologue";
  text += describe_epilogue(problem.epilogue);
  if (const auto& second = problem.second)
    text +=
        fmt::format(" then {}{}", to_string(second->w.shape), describe_epilogue(second->epilogue));
  if (problem.channel_norm) text += fmt::format(" {}-norm", to_string(problem.channel_norm->norm));
  if (problem.statistics) text += " statistics";
  if (problem.derivative) text += " derivative";
  if (problem.norm_backward) text += " norm-backward";
  if (size_of(input.type) == 1) {
    const conv::Tensor& output = problem.pass == conv::Pass::kForward ? problem.y : problem.x;
    text +=
        fmt::format(" to {}{}", to_string(output.type), problem.quantization.amax ? " amax" : "");
  }
  return text;
}

}  // namespace kiln::pytorch
