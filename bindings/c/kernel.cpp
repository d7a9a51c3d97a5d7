#include <fmt/format.h>

#include "boundary.h"

namespace kiln::c {
namespace {

Dim3 to_dim3(std::span<const std::int64_t, 3> sizes) {
  const auto size = [&](std::size_t axis) { return sizes[axis] == 0 ? 1 : sizes[axis]; };
  return {size(0), size(1), size(2)};
}

// What the caller says of the geometry: nothing, the grid, or all of it.
struct GivenGeometry {
  std::optional<Dim3> grid;
  std::optional<Geometry> whole;

  explicit GivenGeometry(const kiln_geometry* pointer) {
    if (pointer == nullptr) return;
    const kiln_geometry given = read(pointer, "geometry");
    const auto rank = std::max<std::int64_t>(in_range(given.grid_rank, 0, 3, "grid_rank"), 1);
    if (std::any_of(given.grid + rank, given.grid + 3, [](auto n) { return n != 0 && n != 1; })) {
      refuse("the grid", fmt::format("has more than {} sizes: set grid_rank", rank));
    }
    grid = {given.grid[0], rank > 1 ? given.grid[1] : 1, rank > 2 ? given.grid[2] : 1};
    const Geometry all{*grid,
                       to_dim3(given.block),
                       given.shared,
                       to_dim3(given.cluster),
                       given.cooperative != 0,
                       given.dependent != 0};
    if (std::ranges::count(given.block, 0) != 3) {
      whole = all;
    } else if (all != Geometry{.grid = *grid}) {
      refuse("the geometry", "has no block, so it may have nothing but a grid");
    }
  }

  [[nodiscard]] Geometry complete(const Kernel& kernel, Values scalars, Stream stream) const {
    return whole ? *whole : kernel.geometry_for_grid(*grid, scalars, stream);
  }
};

Swizzle to_swizzle(int bytes) {
  constexpr std::array kBytes = {0, 32, 64, 128};
  const auto* found = std::ranges::find(kBytes, bytes);
  if (found == kBytes.end()) refuse("swizzle", fmt::format("is {}, not 0, 32, 64 or 128", bytes));
  return static_cast<Swizzle>(found - kBytes.begin());
}

TensorMapRecipe to_recipe(const kiln_tensor_map_recipe& given) {
  TensorMapRecipe recipe{.type = to_type(given.type, "recipe.type"),
                         .round_to_tf32 = given.round_to_tf32 != 0,
                         .rank = given.rank,
                         .sizes = std::to_array(given.sizes),
                         .strides = std::to_array(given.strides),
                         .swizzle = to_swizzle(given.swizzle),
                         .box = std::to_array(given.box),
                         .im2col = given.im2col != 0,
                         .lower = std::to_array(given.lower),
                         .upper = std::to_array(given.upper)};
  std::ranges::replace_copy(given.steps, recipe.steps.begin(), 0U, 1U);
  if (given.l2_promotion != 0)
    recipe.l2_promotion = given.l2_promotion == -1 ? 0 : given.l2_promotion;
  return recipe;
}

}  // namespace
}  // namespace kiln::c

namespace c = kiln::c;

kiln_status kiln_tensor_map_encode(const kiln_tensor_map_recipe* recipe, kiln_address address,
                                   kiln_tensor_map* map) {
  return c::guarded([&] {
    const kiln::TensorMap encoded =
        encode_tensor_map(c::to_recipe(c::read(recipe, "recipe")), address);
    std::ranges::copy(encoded.opaque, c::required(map, "map").opaque);
  });
}

void kiln_kernel_destroy(kiln_kernel* kernel) { delete kernel; }

kiln_status kiln_kernel_preload(const kiln_kernel* kernel, kiln_stream stream) {
  return c::guarded([&] { c::kernel_of(kernel).preload(stream); });
}

kiln_status kiln_kernel_launch(const kiln_kernel* kernel, const kiln_geometry* geometry,
                               const kiln_value* arguments, size_t count, kiln_stream stream) {
  return c::guarded([&] {
    const c::ValueList values(arguments, count);
    const c::GivenGeometry given(geometry);
    if (given.whole) return c::kernel_of(kernel).launch_values(*given.whole, values, stream);
    if (given.grid) return c::kernel_of(kernel).launch_grid(*given.grid, values, stream);
    c::kernel_of(kernel).launch_values(values, stream);
  });
}

kiln_status kiln_kernel_launch_lists(const kiln_kernel* kernel, const kiln_geometry* geometry,
                                     const kiln_lists* lists, kiln_stream stream) {
  return c::guarded([&] {
    const kiln::Kernel& self = c::kernel_of(kernel);
    const kiln_lists from = c::read(lists, "lists");
    const c::ValueList scalars(from.scalars, from.scalar_count);
    const kiln::Lists all{c::items(from.inputs, from.input_count, "inputs"),
                          c::items(from.workspaces, from.workspace_count, "workspaces"),
                          c::items(from.outputs, from.output_count, "outputs"), scalars};
    const c::GivenGeometry given(geometry);
    if (given.grid) return self.launch(given.complete(self, scalars, stream), all, stream);
    self.launch(all, stream);
  });
}

kiln_status kiln_kernel_workspace_sizes(const kiln_kernel* kernel, const kiln_geometry* geometry,
                                        const kiln_value* scalars, size_t scalar_count,
                                        kiln_stream stream, size_t* sizes, size_t* count) {
  return c::guarded([&] {
    const kiln::Kernel& self = c::kernel_of(kernel);
    const c::ValueList values(scalars, scalar_count);
    const c::GivenGeometry given(geometry);
    const std::span room = c::items(sizes, c::required(count, "count"), "sizes");
    const std::vector found =
        given.grid ? self.workspace_sizes(given.complete(self, values, stream), values, stream)
                   : self.workspace_sizes(values, stream);
    std::copy_n(found.begin(), std::min(found.size(), room.size()), room.begin());
    *count = found.size();
  });
}

kiln_status kiln_kernel_write_variable(const kiln_kernel* kernel, const char* name,
                                       const void* data, size_t bytes, kiln_stream stream) {
  return c::guarded([&] {
    c::bytes_at(data, bytes, "data");
    c::kernel_of(kernel).write_variable(c::text(name, "name"), data, bytes, stream);
  });
}

kiln_status kiln_kernel_read_variable(const kiln_kernel* kernel, const char* name, void* data,
                                      size_t bytes, kiln_stream stream) {
  return c::guarded([&] {
    c::bytes_at(data, bytes, "data");
    c::kernel_of(kernel).read_variable(c::text(name, "name"), data, bytes, stream);
  });
}

kiln_status kiln_kernel_find_variable(const kiln_kernel* kernel, const char* name,
                                      kiln_stream stream, kiln_address* address, size_t* bytes) {
  return c::guarded([&] {
    const kiln::Variable found = c::kernel_of(kernel).variable(c::text(name, "name"), stream);
    if (address != nullptr) *address = found.address.address();
    if (bytes != nullptr) *bytes = found.size;
  });
}
