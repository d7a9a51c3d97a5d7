#include <fmt/format.h>

#include "kiln/tensor_map.h"

namespace kiln {
namespace {

using Complaint = std::optional<std::string>;

Complaint check_axes(const TensorMapRecipe& recipe) {
  for (int axis = 0; axis < recipe.rank; ++axis) {
    const std::uint64_t size = recipe.sizes[axis];
    if (size == 0 || size > (1ULL << 32)) {
      return fmt::format("the size of axis {} is {}, but must be from 1 to 2^32", axis, size);
    }
    const std::uint64_t stride = recipe.strides[axis];
    if (axis > 0 && (stride % 16 != 0 || stride >= (1ULL << 40))) {
      return fmt::format(
          "the stride of axis {} is {} bytes, but must be a multiple of 16 below 2^40", axis,
          stride);
    }
    const std::uint32_t step = recipe.steps[axis];
    if (step == 0 || step > 8) {
      return fmt::format("the step of axis {} is {}, but must be from 1 to 8", axis, step);
    }
  }
  return std::nullopt;
}

Complaint check_box(const TensorMapRecipe& recipe) {
  for (int axis = 0; axis < (recipe.im2col ? 2 : recipe.rank); ++axis) {
    const std::uint32_t most = recipe.im2col && axis == 1 ? 1024 : 256;
    if (recipe.box[axis] == 0 || recipe.box[axis] > most) {
      return fmt::format("side {} of the box is {}, but must be from 1 to {}", axis,
                         recipe.box[axis], most);
    }
  }
  const std::size_t row = recipe.box[0] * size_of(recipe.type);
  if (row % 16 != 0) {
    return fmt::format("the box's inner side is {} bytes, but must be a multiple of 16", row);
  }
  const std::size_t width = std::size_t{16} << static_cast<int>(recipe.swizzle);
  if (recipe.swizzle != Swizzle::kNone && row > width) {
    return fmt::format("the box's inner side is {} bytes, but the swizzle is only {} wide", row,
                       width);
  }
  return std::nullopt;
}

Complaint check_corners(const TensorMapRecipe& recipe) {
  // The corners of all spatial axes share 16 bits.
  const int limit = 1 << ((16 / (recipe.rank - 2)) - 1);
  for (int axis = 0; axis < recipe.rank - 2; ++axis) {
    const int lower = recipe.lower[axis];
    const int upper = recipe.upper[axis];
    if (std::min(lower, upper) < -limit || std::max(lower, upper) >= limit) {
      return fmt::format(
          "the corners of spatial axis {} are {} and {}, but at rank {} must be from {} to {}",
          axis, lower, upper, recipe.rank, -limit, limit - 1);
    }
    const auto size = static_cast<std::int64_t>(recipe.sizes[axis + 1]);
    if (size + upper - lower <= 0) {
      return fmt::format("the corners {} and {} leave nothing of spatial axis {}, of size {}",
                         lower, upper, axis, size);
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> check_tensor_map(const TensorMapRecipe& recipe) {
  const int least_rank = recipe.im2col ? 3 : 1;
  if (recipe.rank < least_rank || recipe.rank > 5) {
    return fmt::format("the rank is {}, but must be from {} to 5", recipe.rank, least_rank);
  }
  if (recipe.round_to_tf32 && recipe.type != DataType::kF32) {
    return fmt::format("only f32 can be rounded to tf32, but the type is {}",
                       to_string(recipe.type));
  }
  const int promotion = recipe.l2_promotion;
  if (promotion != 0 && promotion != 64 && promotion != 128 && promotion != 256) {
    return fmt::format("the L2 promotion is {} bytes, but must be 0, 64, 128 or 256", promotion);
  }
  if (auto complaint = check_axes(recipe)) return complaint;
  if (auto complaint = check_box(recipe)) return complaint;
  return recipe.im2col ? check_corners(recipe) : std::nullopt;
}

}  // namespace kiln
