#include <fmt/format.h>

#include <limits>

#include "arrays.h"

namespace kiln::python {
namespace {

// Python's axes run outermost first, and the driver's the other way.
template <class T, std::size_t N>
void reverse_into(std::array<T, N>& to, const Dims& from, std::size_t axes, std::string_view what) {
  if (from.size() != axes || axes > N) {
    refuse(fmt::format("{} needs {} values, but has {}", what, std::min(axes, N), from.size()));
  }
  for (std::size_t axis = 0; axis < axes; ++axis) {
    const std::int64_t value = from[axes - 1 - axis];
    if (!std::in_range<T>(value)) refuse(fmt::format("{} can't hold {}", what, value));
    to[axis] = static_cast<T>(value);
  }
}

Swizzle to_swizzle(int bytes) {
  if (bytes == 0) return Swizzle::kNone;
  if (bytes == 32) return Swizzle::k32B;
  if (bytes == 64) return Swizzle::k64B;
  if (bytes == 128) return Swizzle::k128B;
  refuse(fmt::format("swizzle must be 0, 32, 64 or 128 bytes, but is {}", bytes));
}

// All but the box.
ArrayMap describe(nb::handle object, nb::handle steps, int swizzle, int l2_promotion, bool tf32) {
  Array array = ArrayReader(nb::none()).read(object, "array");
  const std::size_t rank = array.shape.size();
  if (rank < 1 || rank > Dims::kMaxRank) {
    refuse(fmt::format("a tensor map has 1 to 5 axes, but the array has {}", rank));
  }
  if (array.strides.back() != 1 && array.shape.back() != 1) {
    refuse(fmt::format("a tensor map needs a stride of 1 on the last axis, but the array's is {}",
                       array.strides.back()));
  }
  // A copy needs only the size of an element that Kiln has no name for.
  const auto type =
      array.type ? array.type : parse_data_type(fmt::format("u{}", 8 * array.item_bytes));
  if (!type) refuse(fmt::format("a tensor map has no elements of {} bytes", array.item_bytes));
  TensorMapRecipe recipe{.type = *type,
                         .round_to_tf32 = tf32,
                         .rank = static_cast<int>(rank),
                         .swizzle = to_swizzle(swizzle),
                         .l2_promotion = l2_promotion};
  Dims shape, strides;
  for (std::size_t axis = 0; axis < rank; ++axis) {
    shape.push_back(array.shape[axis]);
    strides.push_back(array.strides[axis] * array.item_bytes);
  }
  reverse_into(recipe.sizes, shape, rank, "a tensor map's shape");
  reverse_into(recipe.strides, strides, rank, "a tensor map's strides");
  if (!steps.is_none()) reverse_into(recipe.steps, to_dims(steps, "steps"), rank, "steps");
  return {.recipe = recipe, .array = std::move(array)};
}

ArrayMap encoded(ArrayMap result) {
  result.map = encode_tensor_map(result.recipe, result.array.address);
  return result;
}

ArrayMap tiled(nb::handle array, nb::handle box, nb::handle steps, int swizzle, int l2_promotion,
               bool tf32) {
  ArrayMap result = describe(array, steps, swizzle, l2_promotion, tf32);
  reverse_into(result.recipe.box, to_dims(box, "box"), result.recipe.rank, "box");
  return encoded(std::move(result));
}

ArrayMap im2col(nb::handle array, std::int64_t pixels, std::int64_t channels, nb::handle lower,
                nb::handle upper, nb::handle steps, int swizzle, int l2_promotion, bool tf32) {
  ArrayMap result = describe(array, steps, swizzle, l2_promotion, tf32);
  TensorMapRecipe& recipe = result.recipe;
  if (recipe.rank < 3) {
    refuse(fmt::format("an im2col map has 3 to 5 axes, but the array has {}", recipe.rank));
  }
  recipe.im2col = true;
  reverse_into(recipe.box, {pixels, channels}, 2, "the box");
  reverse_into(recipe.lower, to_dims(lower, "lower"), recipe.rank - 2, "lower");
  reverse_into(recipe.upper, to_dims(upper, "upper"), recipe.rank - 2, "upper");
  return encoded(std::move(result));
}

}  // namespace

void bind_tensor_maps(nb::module_& module) {
  nb::class_<ArrayMap>(module, "TensorMap", "A TMA descriptor, which keeps its array alive.")
      .def_static("tiled", tiled, "array"_a, "box"_a, nb::kw_only(), "steps"_a = nb::none(),
                  "swizzle"_a = 0, "l2_promotion"_a = 128, "round_to_tf32"_a = false)
      .def_static("im2col", im2col, "array"_a, nb::kw_only(), "pixels"_a, "channels"_a, "lower"_a,
                  "upper"_a, "steps"_a = nb::none(), "swizzle"_a = 0, "l2_promotion"_a = 128,
                  "round_to_tf32"_a = false)
      .def("__bytes__", [](const ArrayMap& self) { return nb::bytes(&self.map, sizeof self.map); });
}

}  // namespace kiln::python
