#include <algorithm>
#include <charconv>
#include <cstring>

#include "emulator/memory.h"
#include "emulator/ops/fragments.h"
#include "emulator/tensor_copy.h"

// Each warp computes its own 16 rows as it issues a wgmma. Until the wait, a write to the operands
// is a race, and warp.cpp keeps the registers off limits.
namespace kiln::emulator {
namespace {

// An operand in shared memory.
class Matrix {
 public:
  Matrix(const Warp& warp, Slot descriptor, Type type, bool transposed, const Touch& touch)
      : warp_(warp), type_(type), transposed_(transposed), touch_(touch) {
    const u64 bits = warp.wide(descriptor, 0);
    for (int lane = 1; lane < kLanes; ++lane) {
      if (warp.wide(descriptor, lane) != bits) warp.fail(lane, "the lanes' descriptors differ");
    }
    if ((bits >> 49 & 7) != 0) warp.fail(0, "the emulator doesn't know base offsets");
    start_ = (bits & 0x3FFF) << 4;
    leading_ = (bits >> 16 & 0x3FFF) << 4;
    stride_ = (bits >> 32 & 0x3FFF) << 4;
    width_ = std::array<u32, 4>{16, 128, 64, 32}[bits >> 62];
  }

  // Eight rows of A, or eight columns of B.
  [[nodiscard]] ColumnTile tile(u32 first) const {
    std::array<u32, 16 * 4> words;
    for (u32 i = 0; i < 16; ++i) {
      const u32 offset = transposed_ ? mn_major(2 * first, i) : k_major(first + i / 2, i % 2 * 16);
      const SharedPlace place =
          find_shared(warp_, 0, swizzle(start_ + offset, width_), kChunkBytes, kChunkBytes);
      record(warp_, 0, place, kChunkBytes, touch_);
      std::memcpy(&words[4 * i], place.pointer(), kChunkBytes);
    }
    std::array<float, 8 * kMostDepth> values;
    widen_words(type_, words, values.data());
    const int depth = 8 * packing(type_);
    ColumnTile result;
    for (int i = 0; i < 8; ++i) {
      if (!transposed_) std::copy_n(&values[depth * i], depth, result[i].begin());
      for (int k = 0; transposed_ && k < depth; ++k) result[i][k] = values[8 * k + i];
    }
    return result;
  }

 private:
  [[nodiscard]] u32 k_major(u32 index, u32 byte) const {
    return index / 8 * stride_ + index % 8 * width_ + (width_ == 16 ? byte / 16 * leading_ : byte);
  }
  [[nodiscard]] u32 mn_major(u32 byte, u32 k) const {
    const auto [across, down] =
        width_ == 16 ? std::pair(stride_, leading_) : std::pair(leading_, stride_);
    return byte / width_ * across + byte % width_ + k / 8 * down + k % 8 * width_;
  }

  const Warp& warp_;
  Type type_;
  bool transposed_;
  Touch touch_;
  u32 start_, leading_, stride_, width_;
};

struct Product {
  void operator()(Warp& warp, Mask mask) const {
    if (mask != kAllLanes || (warp.index | 3) >= std::ssize(warp.block->warps)) {
      warp.fail(first_lane(mask), "needs a whole warpgroup");
    }
    if (!warp.products_fenced) warp.fail(0, "no wgmma.fence comes before this");
    const Touch touch = warp.touch_async(Use::kRead, warp.products, true);
    warp.product_writing.resize(warp.grid->program.slots);
    warp.product_reading.resize(warp.grid->program.slots);
    for (const Slot slot : sums) warp.product_writing[slot] = touch.time;

    RowTile rows = a.size() == 1 ? shared_rows(warp, touch) : register_rows(warp, touch);
    for (int k = 0; negates && k < depth(); ++k) {
      for (float& value : rows[k]) value = -value;
    }
    const Matrix matrix(warp, b, b_type, transposes_b, touch);
    const std::size_t each = sums.size() * 8 / columns;
    for (u32 n = 0; n < columns; n += 8) {
      const auto part = std::span(sums).subspan(n / 8 * each, each);
      multiply(warp, rows, matrix.tile(n), depth(), !type.is_float(),
               part.first(warp[adds][0] & 1 ? each : 0), part);
    }
  }

  [[nodiscard]] int depth() const { return 8 * packing(type); }

  [[nodiscard]] RowTile shared_rows(const Warp& warp, const Touch& touch) const {
    const Matrix matrix(warp, a[0], type, transposes_a, touch);
    RowTile rows;
    for (int m = 0; m < 16; m += 8) {
      const ColumnTile half = matrix.tile(warp.index % 4 * 16 + m);
      for (int k = 0; k < depth(); ++k) {
        for (int i = 0; i < 8; ++i) rows[k][m + i] = half[i][k];
      }
    }
    return rows;
  }

  RowTile register_rows(Warp& warp, const Touch& touch) const {
    for (const Slot slot : a) {
      if (warp.product_writing[slot] > warp.products.finished) {
        warp.fail(0, "the A operand is the accumulator of a wgmma that hasn't been waited for");
      }
      warp.product_reading[slot] = touch.time;
    }
    return rows_from(warp, type, a);
  }

  Type type;
  Type b_type;
  u32 columns = 0;
  std::vector<Slot> sums;
  std::vector<Slot> a;  // a descriptor, or four registers
  Slot b = 0;
  Slot adds = 0;
  bool negates = false;
  bool transposes_a = false;
  bool transposes_b = false;
};

void decode_product(Decoder& d) {
  Product product{.type = d.type(1),
                  .b_type = d.type(2),
                  .sums = d.dest_slots(d.operand(0)),
                  .a = d.sources(d.operand(1)),
                  .b = d.source(2),
                  .adds = d.source(3)};
  require_product_types(d);
  const std::string_view shape = d.take_prefixed("m64n");
  std::from_chars(shape.begin(), shape.end(), product.columns);
  Decoder::require(product.sums.size() * 2 * packing(d.type(0)) == product.columns, "this shape");
  Decoder::require(shape.ends_with(fmt::format("k{}", product.depth())), "this shape");
  if (product.type.is_float()) {
    product.negates = d.immediate(4) != d.immediate(5);
  } else {
    Decoder::require(product.columns <= 32 || product.columns % 16 == 0, "this shape");
  }
  if (packing(product.type) != 2) {
    Decoder::require(d.operands() == (product.type.is_float() ? 6 : 4), "these operands");
  } else {
    product.transposes_a = product.a.size() == 1 && d.immediate(6) != 0;
    product.transposes_b = d.immediate(d.operands() - 1) != 0;
  }
  d.emit(product).kind = Instruction::Kind::kProduct;
}

}  // namespace

bool decode_wgmma(Decoder& d) {
  if (d.opcode() != "wgmma") return false;
  d.ignore({"sync", "aligned"});
  d.converge();
  if (d.take("fence")) {
    d.emit([](Warp& warp, Mask) { warp.products_fenced = true; });
  } else if (d.take("commit_group")) {
    d.emit([](Warp& warp, Mask) { warp.products.commit(); });
  } else if (d.take("wait_group")) {
    d.emit(
        [pending = d.immediate(0)](Warp& warp, Mask) { warp.products.wait(pending, warp.clock); });
  } else {
    Decoder::require(d.take("mma_async"));
    decode_product(d);
  }
  return true;
}

}  // namespace kiln::emulator
