#include "emulator/memory.h"
#include "emulator/ops/fragments.h"

// ldmatrix, stmatrix, movmatrix and mma.sync.
namespace kiln::emulator {
namespace {

// An 8 x 8 matrix of 16-bit elements lies across the lanes row by row, two elements to a lane.
Lanes transposed(const Lanes& matrix) {
  Lanes result;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int from = lane % 4 * 8 + lane / 8, shift = lane / 4 % 2 * 16;
    result[lane] = (matrix[from] >> shift & 0xFFFF) | matrix[from + 4] >> shift << 16;
  }
  return result;
}

void require_whole_warp(const Warp& warp, Mask mask) {
  if (mask != kAllLanes) warp.fail(first_lane(mask), "needs all 32 lanes, but some have exited");
}

void decode_matrix_access(Decoder& d, bool loads) {
  const bool transposes = d.take("trans");
  const int count = d.take_one({"x1", "x2", "x4"});
  Decoder::require(d.take("m8n8") && d.type().bits == 16 && count >= 0);
  const Access access{d.address(loads ? 1 : 0, d.take_space()), kChunkBytes, true};
  const std::vector<Slot> slots = loads ? d.dest_slots(d.operand(0)) : d.sources(d.operand(1));
  Decoder::require(slots.size() == 1U << count);
  d.emit([=](Warp& warp, Mask mask) {
    require_whole_warp(warp, mask);
    const Mask rows = kAllLanes >> (kLanes - 8 * slots.size());
    Payload payload;
    if (loads) load(warp, access, rows, payload);
    for (std::size_t i = 0; i < slots.size(); ++i) {
      Lanes matrix = warp[slots[i]];
      if (loads) {
        for (int lane = 0; lane < kLanes; ++lane)
          matrix[lane] = payload[8 * i + lane / 4][lane % 4];
        warp[slots[i]] = transposes ? transposed(matrix) : matrix;
      } else {
        if (transposes) matrix = transposed(matrix);
        for (int lane = 0; lane < kLanes; ++lane)
          payload[8 * i + lane / 4][lane % 4] = matrix[lane];
      }
    }
    if (!loads) store(warp, access, rows, payload);
  });
}

void decode_mma(Decoder& d) {
  const Type type = d.type(1), b_type = d.type(2);
  const int shape = d.take_one({"m16n8k4", "m16n8k8", "m16n8k16", "m16n8k32"});
  Decoder::require(shape >= 0 && d.take("row") && d.take("col"), "this shape");
  require_product_types(d);
  const int depth = 4 << shape, span = 4 * packing(type);
  const std::vector<Slot> to = d.dest_slots(d.operand(0)), a = d.sources(d.operand(1)),
                          b = d.sources(d.operand(2)), from = d.sources(d.operand(3));
  Decoder::require(std::ssize(b) * span == depth && a.size() == 2 * b.size(), "these operands");
  d.emit([=](Warp& warp, Mask mask) {
    require_whole_warp(warp, mask);
    ColumnTile columns;
    for (std::size_t i = 0; i < b.size(); ++i) {
      std::array<float, 4 * kLanes> values;
      widen_words(b_type, warp[b[i]], values.data());
      for (int n = 0; n < 8; ++n) {
        for (int k = 0; k < span; ++k) columns[n][i * span + k] = values[n * span + k];
      }
    }
    multiply(warp, rows_from(warp, type, a), columns, depth, !type.is_float(), from, to);
  });
}

}  // namespace

void require_product_types(const Decoder& d) {
  const Type sums = d.type(0), a = d.type(1), b = d.type(2);
  const bool bytes = a.bits == 8 && b.bits == 8 && a.is_float() == b.is_float();
  const bool wider = a == b && (a == kF16 || a.kind == Type::kBFloat || a.kind == Type::kTf32);
  Decoder::require((bytes || wider) && sums.is_float() == a.is_float(), "these types");
}

RowTile rows_from(const Warp& warp, Type type, std::span<const Slot> registers) {
  const int span = 4 * packing(type);
  RowTile tile;
  for (std::size_t i = 0; i < registers.size(); ++i) {
    std::array<float, 4 * kLanes> values;
    widen_words(type, warp[registers[i]], values.data());
    for (int k = 0; k < span; ++k) {
      for (int m = 0; m < 8; ++m) tile[i / 2 * span + k][i % 2 * 8 + m] = values[m * span + k];
    }
  }
  return tile;
}

void multiply(Warp& warp, const RowTile& a, const ColumnTile& b, int depth, bool integers,
              std::span<const Slot> from, std::span<const Slot> to) {
  using Column = float __attribute__((vector_size(16 * sizeof(float))));
  std::array<std::array<float, 16>, 8> products;
  for (int n = 0; n < 8; ++n) {
    Column sum{};
    for (int k = 0; k < depth; ++k) sum += std::bit_cast<Column>(a[k]) * b[n][k];
    products[n] = std::bit_cast<RowTile::value_type>(sum);
  }
  std::array<Lanes, 4> sums{};
  for (int i = 0; i < 4; ++i) {
    if (from.size() == 4) sums[i] = warp[from[i]];
    for (int lane = 0; from.size() == 2 && lane < kLanes; ++lane) {
      sums[i][lane] = std::bit_cast<u32>(widen_f16(warp[from[i / 2]][lane] >> i % 2 * 16));
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      const float product = products[lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8];
      // 32 products of bytes are exact in f32.
      sums[i][lane] = integers ? sums[i][lane] + static_cast<i32>(product)
                               : std::bit_cast<u32>(std::bit_cast<float>(sums[i][lane]) + product);
    }
  }
  for (std::size_t i = 0; i < to.size(); ++i) {
    if (to.size() == 4) warp[to[i]] = sums[i];
    for (int lane = 0; to.size() == 2 && lane < kLanes; ++lane) {
      warp[to[i]][lane] = narrow(kF16, widen(kF32, sums[2 * i][lane])) |
                          narrow(kF16, widen(kF32, sums[2 * i + 1][lane])) << 16;
    }
  }
}

bool decode_matrix(Decoder& d) {
  const std::string_view op = d.opcode();
  if (op != "ldmatrix" && op != "stmatrix" && op != "movmatrix" && op != "mma") return false;
  d.ignore({"sync", "aligned"});
  d.converge();
  if (op == "mma") {
    decode_mma(d);
  } else if (op == "movmatrix") {
    Decoder::require(d.take("m8n8") && d.take("trans"));
    d.emit([dest = d.dest(0), source = d.source(1)](Warp& warp, Mask mask) {
      require_whole_warp(warp, mask);
      warp[dest.slot] = transposed(warp[source]);
    });
  } else {
    decode_matrix_access(d, op == "ldmatrix");
  }
  return true;
}

}  // namespace kiln::emulator
