#include "driver/tensor_map.h"

#include <cstring>
#include <limits>

#include "base/fail.h"
#include "driver/context.h"
#include "driver/pointer.h"

namespace kiln::driver {
namespace {

static_assert(sizeof(CUtensorMap) == sizeof(TensorMap));

// Some drivers set a bit that makes TMA fault now and then on small tensors that aren't dense.
constexpr int kLastDriverWithSmallTensorFault = 13010;
constexpr std::uint64_t kSmallTensorBytes = 128 << 10;
constexpr std::uint64_t kSmallTensorFaultBit = 1ULL << 21;  // of the second word

CUtensorMapDataType element_type(const TensorMapRecipe& recipe) {
  switch (recipe.type) {
    case DataType::kBool:
    case DataType::kE4M3:
    case DataType::kE5M2:
    case DataType::kI8:
    case DataType::kU8: return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case DataType::kI16:
    case DataType::kU16: return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case DataType::kI32: return CU_TENSOR_MAP_DATA_TYPE_INT32;
    case DataType::kU32: return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    case DataType::kI64: return CU_TENSOR_MAP_DATA_TYPE_INT64;
    case DataType::kU64: return CU_TENSOR_MAP_DATA_TYPE_UINT64;
    case DataType::kF16: return CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
    case DataType::kBF16: return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
    case DataType::kF64: return CU_TENSOR_MAP_DATA_TYPE_FLOAT64;
    case DataType::kF32: break;
  }
  return recipe.round_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
}

CUtensorMapL2promotion l2_promotion(int bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_L2_PROMOTION_NONE;
  if (bytes == 64) return CU_TENSOR_MAP_L2_PROMOTION_L2_64B;
  return bytes == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B;
}

void require_valid(const TensorMapRecipe& recipe, DevicePtr address) {
  if (const auto complaint = check_tensor_map(recipe)) {
    fail(ErrorCode::kInvalidArgument, "can't encode a tensor map: {}", *complaint);
  }
  if (!address || address.address() % 16 != 0) {
    fail(ErrorCode::kInvalidArgument,
         "can't encode a tensor map: the address is {:#x}, but must be a non-zero multiple of 16",
         address.address());
  }
}

}  // namespace

std::uint64_t span_bytes(const TensorMapRecipe& recipe) {
  std::uint64_t bytes = recipe.sizes[0] * size_of(recipe.type);
  for (int axis = 1; axis < recipe.rank; ++axis) {
    std::uint64_t more = 0;
    if (__builtin_mul_overflow(recipe.sizes[axis] - 1, recipe.strides[axis], &more) ||
        __builtin_add_overflow(bytes, more, &bytes)) {
      return std::numeric_limits<std::uint64_t>::max();
    }
  }
  return bytes;
}

void encode_tensor_map(const TensorMapRecipe& recipe, DevicePtr address, void* out) {
  require_valid(recipe, address);
  static_assert(static_cast<int>(Swizzle::k128B) == CU_TENSOR_MAP_SWIZZLE_128B);
  const auto swizzle = static_cast<CUtensorMapSwizzle>(recipe.swizzle);
  auto* base = reinterpret_cast<void*>(address.address());
  const Api& cuda = api();
  CUtensorMap map;
  check(
      recipe.im2col
          ? cuda.encode_im2col(&map, element_type(recipe), recipe.rank, base, recipe.sizes.data(),
                               &recipe.strides[1], recipe.lower.data(), recipe.upper.data(),
                               recipe.box[0], recipe.box[1], recipe.steps.data(),
                               CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                               l2_promotion(recipe.l2_promotion), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)
          : cuda.encode_tiled(&map, element_type(recipe), recipe.rank, base, recipe.sizes.data(),
                              &recipe.strides[1], recipe.box.data(), recipe.steps.data(),
                              CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                              l2_promotion(recipe.l2_promotion), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "encode a tensor map");
  if (cuda.version <= kLastDriverWithSmallTensorFault && span_bytes(recipe) < kSmallTensorBytes) {
    map.opaque[1] &= ~kSmallTensorFaultBit;
  }
  std::memcpy(out, &map, sizeof(map));
}

}  // namespace kiln::driver

kiln::TensorMap kiln::encode_tensor_map(const TensorMapRecipe& recipe, DevicePtr address) {
  driver::require_valid(recipe, address);
  // The driver wants a context. With none current, that of the tensor's device will do.
  const bool has_context = driver::current_context() != nullptr;
  const int ordinal = has_context ? 0 : std::max(driver::inspect_pointer(address).ordinal, 0);
  const driver::ContextScope scope(nullptr, ordinal);
  TensorMap map;
  driver::encode_tensor_map(recipe, address, &map);
  return map;
}
