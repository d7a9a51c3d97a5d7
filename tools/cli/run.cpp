#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <deque>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/file.h"
#include "cli/command.h"
#include "cli/run_arguments.h"
#include "formats/notation.h"
#include "kiln/manager.h"
#include "kiln/memory.h"
#include "launch/arguments.h"

namespace kiln::cli {
namespace {

namespace fs = std::filesystem;
using Kind = Param::Kind;

struct Arguments {
  std::string pack;
  std::string kernel;
  std::vector<std::string> values;
  std::string out_dir;
  std::string grid;
  std::string block;
  std::int64_t shared = -1;
  bool json = false;
};

std::optional<Dim3> parse_axes(const char* option, std::string text, bool in_pack) {
  if (text.empty() && in_pack) return std::nullopt;
  if (text.empty()) throw UsageError(fmt::format("the pack leaves {} to the caller", option));
  std::ranges::replace(text, ',', 'x');
  try {
    Dims sizes = tools::parse_sizes(text);
    if (sizes.size() > 3) fail(ErrorCode::kInvalidArgument, "expected at most 3 axes");
    while (sizes.size() < 3) sizes.push_back(1);
    return Dim3{sizes[0], sizes[1], sizes[2]};
  } catch (const Error& error) {
    throw UsageError(fmt::format("{}: {}", option, error.what()));
  }
}

bool is_buffer(const Param& param) {
  return param.kind == Kind::kPointer || param.kind == Kind::kTensorMap;
}

bool is_written(const HostArgument& argument) {
  const Param& param = argument.param;
  return is_buffer(param) && argument.array &&
         (param.role == Role::kOutput || param.role == Role::kInout);
}

fs::path output_path(const Arguments& arguments, const HostArgument& argument) {
  return fs::path(arguments.out_dir) / (argument.param.name + ".npy");
}

void check_no_input_is_lost(const Arguments& arguments, std::span<const HostArgument> host) {
  for (const HostArgument& output : host) {
    for (const HostArgument& input : host) {
      std::error_code ignored;
      if (is_written(output) &&
          fs::equivalent(output_path(arguments, output), input.file, ignored)) {
        throw UsageError(
            fmt::format("the result would replace the input {}; choose another --out-dir",
                        input.file.string()));
      }
    }
  }
}

TensorMap tiled_map(const Param& param, const tools::Array& array, DevicePtr address) {
  if (array.shape.size() != param.box.size() || param.box.size() > Dims::kMaxRank) {
    fail(ErrorCode::kInvalidArgument, "{} has {} axes, but the box of its tensor map has {}",
         param.name, array.shape.size(), param.box.size());
  }
  TensorMapRecipe recipe{.type = param.type,
                         .rank = static_cast<int>(param.box.size()),
                         .swizzle = static_cast<Swizzle>(std::min(param.swizzle / 32, 3))};
  std::uint64_t stride = size_of(param.type);
  for (std::size_t axis = 0; axis < param.box.size(); ++axis) {
    recipe.sizes[axis] = static_cast<std::uint64_t>(array.shape[param.box.size() - 1 - axis]);
    recipe.box[axis] = static_cast<std::uint32_t>(param.box[axis]);
    recipe.strides[axis] = std::exchange(stride, stride * recipe.sizes[axis]);
  }
  return encode_tensor_map(recipe, address);
}

// The arguments on the device, from upload to download.
class Session {
 public:
  Session(const Kernel& kernel, std::span<const HostArgument> host)
      : kernel_(kernel), host_(host), addresses_(host.size()), values_(host.size()) {
    for (std::size_t i = 0; i < host.size(); ++i) upload(i);
  }

  Geometry launch(std::optional<Dim3> grid, std::optional<Dim3> block, std::int64_t shared) {
    const KernelSpec& spec = kernel_.spec();
    std::vector<Value> scalars;
    for (std::size_t i = 0; i < host_.size(); ++i) {
      if (spec.params && host_[i].param.kind != Kind::kPointer) scalars.push_back(values_[i]);
    }
    Geometry geometry{.cooperative = spec.cooperative, .dependent = spec.dependent};
    if (spec.block.empty()) {
      geometry.grid = *grid;
    } else {
      geometry = grid ? kernel_.geometry_for_grid(*grid, scalars, stream_)
                      : kernel_.geometry(scalars, stream_);
    }
    if (block) geometry.block = *block;
    if (shared >= 0) geometry.shared = shared;
    add_workspaces(geometry, scalars);
    kernel_.launch_values(geometry, values_, stream_);
    synchronize(stream_);
    return geometry;
  }

  // In the type that the input had. NumPy reads no bfloat16, so that becomes f32.
  tools::Array download(std::size_t i) {
    tools::Array array = on_device(host_[i]);
    copy_to_host(array.bytes.data(), addresses_[i], array.bytes.size(), stream_);
    return array.type == DataType::kBF16 ? converted(array, DataType::kF32) : array;
  }

 private:
  static tools::Array on_device(const HostArgument& argument) {
    const bool rounds =
        argument.param.type == DataType::kBF16 && argument.array->type == DataType::kF32;
    return rounds ? converted(*argument.array, DataType::kBF16) : *argument.array;
  }

  DevicePtr allocate(std::size_t bytes) {
    const DeviceBuffer& buffer = buffers_.emplace_back(std::max<std::size_t>(bytes, 1), stream_);
    fill_bytes(buffer.get(), 0, buffer.size(), stream_);
    return buffer.get();
  }

  void upload(std::size_t i) {
    const auto& [param, given, file] = host_[i];
    if (!given) return;
    if (!is_buffer(param)) {
      values_[i] = Value::bytes(given->bytes.data(), given->bytes.size());
      return;
    }
    const tools::Array array = on_device(host_[i]);
    addresses_[i] = allocate(array.bytes.size());
    copy_to_device(addresses_[i], array.bytes.data(), array.bytes.size(), stream_);
    values_[i] = param.kind == Kind::kPointer
                     ? Value(addresses_[i])
                     : Value::of(maps_.emplace_back(tiled_map(param, array, addresses_[i])));
  }

  // Those that aren't in the signature, which follow the arguments.
  void add_workspaces(const Geometry& geometry, Values scalars) {
    const KernelSpec& spec = kernel_.spec();
    std::size_t count = spec.workspaces.size();
    for (const Scratch& scratch : spec.scratch) count += scratch.bytes != 0 ? 1 : 0;
    if (count == 0) return;
    const std::vector<std::size_t> sizes = kernel_.workspace_sizes(geometry, scalars, stream_);
    for (const std::size_t size : std::span(sizes).last(count))
      values_.emplace_back(allocate(size));
  }

  const Kernel& kernel_;
  std::span<const HostArgument> host_;
  OwnedStream stream_;
  std::deque<DeviceBuffer> buffers_;
  std::deque<TensorMap> maps_;
  std::vector<DevicePtr> addresses_;
  std::vector<Value> values_;
};

int run(const Arguments& arguments) {
  const KernelPack pack = KernelPack::open(arguments.pack);
  const KernelData& data = pack.data()->at(arguments.kernel);
  const auto grid = parse_axes("--grid", arguments.grid, !data.spec.grid.empty());
  const auto block = parse_axes("--block", arguments.block, !data.spec.block.empty());
  KernelManager manager;
  const auto host =
      read_arguments(data, arguments.values, [&] { return manager.device().sm_count; });
  check_no_input_is_lost(arguments, host);

  const auto kernel = manager.get(pack, arguments.kernel);
  Session session(*kernel, host);
  const Geometry geometry = session.launch(grid, block, arguments.shared);
  make_folders(arguments.out_dir);
  nlohmann::json outputs = nlohmann::json::object();
  for (std::size_t i = 0; i < host.size(); ++i) {
    if (!is_written(host[i])) continue;
    const fs::path path = output_path(arguments, host[i]);
    tools::write_npy(path, session.download(i));
    outputs[host[i].param.name] = path.string();
  }

  const auto axes = [](const Dim3& size) { return std::array{size.x, size.y, size.z}; };
  if (arguments.json) {
    const nlohmann::json report = {{"kernel", arguments.kernel},
                                   {"grid", axes(geometry.grid)},
                                   {"block", axes(geometry.block)},
                                   {"shared", geometry.shared},
                                   {"outputs", outputs}};
    fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
    return kSuccess;
  }
  fmt::print("Ran {} on {}, with grid {} and block {}\n", arguments.kernel, manager.device().name,
             fmt::join(axes(geometry.grid), "x"), fmt::join(axes(geometry.block), "x"));
  for (const auto& path : outputs) fmt::print("Wrote {}\n", path.get<std::string>());
  return kSuccess;
}

}  // namespace

void add_run(Command root) {
  Command command = root.subcommand("run", "Launch a pack's kernel on .npy files");
  Arguments& arguments = command.runs(run);
  command.required("PACK", &arguments.pack, "The pack's folder")
      .required("KERNEL", &arguments.kernel, "The kernel's name")
      .optional("VALUES", &arguments.values, "NAME=FILE.npy, NAME=NUMBER or NAME=zeros:SHAPE")
      .required("--out-dir", &arguments.out_dir, "Where each written array goes, as NAME.npy")
      .optional("--grid", &arguments.grid, "The grid, as X, XxY or XxYxZ; the pack's by default")
      .optional("--block", &arguments.block, "The block; the pack's by default")
      .optional("--shared", &arguments.shared, "Dynamic shared bytes; the pack's by default")
      .optional("--json", &arguments.json, "Print JSON");
}

}  // namespace kiln::cli
