#pragma once

#include "conv/rewrite/packed/config.h"
#include "conv/rewrite/rewrite.h"

// Rewrites in three launches. The first copies the inputs to the workspace in another arrangement,
// the second is a convolution of the copies, and the third makes the output from its raw sums.
namespace kiln::conv {

using device::packed::Packing;

// Which of a copy's axes lie along its rows. The taps of its windows count among its channels.
// kBatch has the pixels of all images.
enum class Along { kChannels, kPixels, kBatch, kOuter };

// How one of x, w and y is to lie in the workspace.
struct Arrangement {
  std::array<device::packed::Cut, device::kAxes> cuts;
  Along along = Along::kChannels;
  bool taps_first = false;  // they run faster than the tensor's own channels
  bool flip = false;
  int groups = 1;                // that the axis along its rows has, if each is to be padded apart
  int alignment = kVectorBytes;  // that an input's rows, or their groups, are padded to

  // With no cuts.
  static Arrangement of(const i64 (&sizes)[device::kAxes]);
};

// What a rewrite asks for. A tensor with no arrangement is used as it lies.
struct Restatement {
  std::array<std::string_view, 3> names;  // of the buffers for x, w and y
  std::optional<Arrangement> x, w, y;
  // The part's. A copy's strides take the place of its tensor's.
  device::Shape shape;
  bool splits = false;  // each input becomes bf16 parts
  bool repairs = false;
};

class Packed {
 public:
  Packed(const Request& request, const Restatement& restatement);

  [[nodiscard]] std::string refusal() const;
  [[nodiscard]] std::size_t scratch_bytes() const { return bytes_; }
  [[nodiscard]] Request part() const;

  [[nodiscard]] Steps pack() const;
  [[nodiscard]] Cost pack_cost() const;
  [[nodiscard]] Steps unpack() const;
  [[nodiscard]] Cost unpack_cost() const;

 private:
  struct Copy {
    Packing packing;
    Operand operand;
    device::Strides strides;
  };

  enum Tensor { kOfX, kOfW, kOfY };
  void add_copy(Tensor tensor, const Arrangement& arrangement);

  const Request& request_;
  Restatement restatement_;
  Tensor source_, other_, output_;
  std::array<std::optional<Copy>, 3> copies_;
  std::size_t bytes_ = 0;
};

template <auto kRestate, auto kMember>
auto of_packed(const Request& request) {
  return (Packed(request, kRestate(request)).*kMember)();
}

// `kRestate` is called only for a request that `kRefusal` lets through.
template <auto kRefusal, auto kRestate>
constexpr Rewrite packed_rewrite(std::string_view name, bool repairs) {
  const auto refusal = [](const Request& request) {
    if (std::string why = kRefusal(request); !why.empty()) return why;
    return of_packed<kRestate, &Packed::refusal>(request);
  };
  const auto parts = [](const Request& request) {
    return std::vector{of_packed<kRestate, &Packed::part>(request)};
  };
  return {
      .algorithm = {.name = name,
                    .uses_tensor_cores = true,
                    .takes_8_bit = true,
                    .fuses = {.prologue = true},
                    .refusal = refusal},
      .parts = parts,
      .scratch_bytes = of_packed<kRestate, &Packed::scratch_bytes>,
      .before = {of_packed<kRestate, &Packed::pack>, of_packed<kRestate, &Packed::pack_cost>},
      .after = {of_packed<kRestate, &Packed::unpack>, of_packed<kRestate, &Packed::unpack_cost>},
      .repairs = repairs};
}

// Why the copies can't be made of any such request, or nothing.
std::string packing_refusal(const Request& request);

}  // namespace kiln::conv
