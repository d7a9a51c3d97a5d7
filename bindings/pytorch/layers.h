#pragma once

#include <array>
#include <unordered_map>
#include <vector>

#include "pytorch/call.h"
#include "pytorch/slot.h"

namespace kiln::pytorch {

// The calls that differ only in the batch, the spatial sizes and the strides of their activations.
struct Layer {
  int own_plans = 0;
  bool sizes_vary = false;  // a compiled graph has said so, and only hot sizes get their own plans
  // With run-time shapes, for small activations and for large ones.
  std::array<std::shared_ptr<Slot>, 2> general;
};

// A layer at one size.
struct Size {
  Size(const conv::Problem& problem, Layer* layer) : problem(problem), layer(layer) {}

  const conv::Problem problem;
  Layer* const layer;  // null if the table has no room for it
  std::shared_ptr<Slot> own;
  std::shared_ptr<Slot> general;
  std::uint64_t calls = 0;
  bool ran_on_pytorch = false;
  // The choice that was last found ready for this size, and its workspace here.
  std::shared_ptr<const Choice> ready;
  std::size_t workspace = 0;
};

// Decides which sizes get a plan of their own, so that compiles and memory stay bounded.
// Router::mutex_ guards it, and each Layer and Size in it.
class LayerTable {
 public:
  // Counts the call. Its size has at least one slot, unless the table is full and it needn't wait.
  std::shared_ptr<Size> visit(const Call& call, const DeviceInfo& gpu, bool capturing, bool waits);
  // For a call that a compiled graph will make. If its size is fixed, that gets a plan of its own.
  std::shared_ptr<Size> expect(const Call& call, const DeviceInfo& gpu, bool sizes_vary);

  [[nodiscard]] std::vector<std::shared_ptr<Size>> sizes() const;
  // Oldest first.
  [[nodiscard]] std::vector<std::shared_ptr<Slot>> slots() const;

 private:
  // All but the problem that a plan depends on. A green context's stream has a part of its GPU.
  struct Setting {
    int device = 0;
    int sm_count = 0;
    int cluster_limit = 0;
    bool deterministic = false;
    bool operator==(const Setting&) const = default;
  };
  struct Key {
    conv::Problem problem;
    Setting setting;
  };
  // The same without the copy, for looking up.
  struct KeyView {
    KeyView(const conv::Problem& problem, Setting setting) : problem(problem), setting(setting) {}
    KeyView(const Key& key) : KeyView(key.problem, key.setting) {}

    const conv::Problem& problem;
    Setting setting;
  };
  struct Compare {
    using is_transparent = void;
    std::size_t operator()(KeyView key) const;
    bool operator()(KeyView a, KeyView b) const;
  };
  template <class Value>
  using Map = std::unordered_map<Key, Value, Compare, Compare>;

  std::shared_ptr<Size> find_or_add(const Call& call, const DeviceInfo& gpu);
  void give_slot(Size& size, const Call& call, const DeviceInfo& gpu, bool own, bool waits);
  std::shared_ptr<Size> add(const conv::Problem& problem, Setting setting);

  Map<Layer> layers_;
  Map<std::shared_ptr<Size>> sizes_;
  std::size_t cold_added_ = 0;  // since the sizes were last swept
  std::vector<std::weak_ptr<Slot>> slots_;
};

// Such as "f16 64x3x7x7 channels-last stride 2x2 pad 3x3 bias".
std::string describe_layer(const conv::Problem& problem);

}  // namespace kiln::pytorch
