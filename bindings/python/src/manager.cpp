#include "convert.h"

namespace kiln::python {
namespace {

using Path = std::filesystem::path;

std::optional<DebugMode> to_debug_mode(nb::handle debug) {
  if (debug.is_none()) return std::nullopt;
  if (PyBool_Check(debug.ptr())) return debug.ptr() == Py_True ? DebugMode::kOn : DebugMode::kOff;
  if (debug.equal(nb::str("full"))) return DebugMode::kFull;
  refuse(std::string("debug must be True, False or 'full', but is ") + nb::repr(debug).c_str());
}

void construct(KernelManager* self, int device, nb::handle debug, std::optional<Path> cache_dir,
               std::optional<std::uint64_t> cache_max, std::optional<std::vector<Path>> pack_path,
               std::optional<bool> jit, std::optional<bool> tune, std::optional<Path> dump_dir,
               std::optional<std::uint64_t> dump_max, std::optional<std::size_t> max_modules,
               std::optional<bool> nvtx, int compile_threads) {
  new (self) KernelManager({.debug = to_debug_mode(debug),
                            .cache_dir = std::move(cache_dir),
                            .cache_max = cache_max,
                            .pack_path = std::move(pack_path),
                            .jit = jit,
                            .tune = tune,
                            .dump_dir = std::move(dump_dir),
                            .dump_max = dump_max,
                            .max_modules = max_modules,
                            .nvtx = nvtx,
                            .device = device,
                            .compile_threads = compile_threads});
}

std::shared_ptr<Kernel> get(KernelManager& manager, const KernelPack& pack, std::string_view name,
                            bool defer, bool reload) {
  return without_gil([&] { return manager.get(pack, name, {.defer = defer, .reload = reload}); });
}

nb::object compile(KernelManager& manager, const KernelPack& pack, std::string_view name,
                   std::string_view arch) {
  const CompiledKernel compiled =
      without_gil([&] { return manager.compile(pack, name, Arch::parse(arch)); });
  constexpr std::array kOrigins = {"pack", "disk_cache", "compiler"};
  return record("Compiled", nb::bytes(compiled.image->data(), compiled.image->size()),
                compiled.symbol, compiled.log,
                kOrigins.at(static_cast<std::size_t>(compiled.origin)), compiled.seconds);
}

void preload(KernelManager& manager, const KernelPack& pack, nb::handle given) {
  without_gil([&, stream = to_stream(given)] { manager.preload(pack, stream); });
}

std::size_t trim(KernelManager& manager, std::optional<std::size_t> keep, nb::handle given) {
  return without_gil([&, stream = to_stream(given)] {
    return keep ? manager.trim_to(*keep, stream) : manager.trim(stream);
  });
}

nb::object statistics(const KernelManager& manager) {
  const Statistics now = manager.statistics();
  return record("Statistics", now.memory_hits, now.pack_hits, now.disk_hits, now.compiles,
                now.loads, now.unloads, now.compile_seconds, now.kernels, now.modules);
}

}  // namespace

void bind_manager(nb::module_& module) {
  const auto none = nb::none();
  nb::class_<KernelManager>(module, "Manager", "Compiles, caches and loads kernels.")
      .def("__init__", construct, nb::kw_only(), "device"_a = 0, "debug"_a = none,
           "cache_dir"_a = none, "cache_max"_a = none, "pack_path"_a = none, "jit"_a = none,
           "tune"_a = none, "dump_dir"_a = none, "dump_max"_a = none, "max_modules"_a = none,
           "nvtx"_a = none, "compile_threads"_a = 0)
      .def("get", get, "pack"_a, "name"_a, nb::kw_only(), "defer"_a = false, "reload"_a = false)
      .def("compile", compile, "pack"_a, "name"_a, "arch"_a)
      .def("preload", preload, "pack"_a, "stream"_a = none)
      .def("trim", trim, "keep"_a = none, "stream"_a = none)
      .def("export_pack", &KernelManager::export_pack, "folder"_a, WithoutGil())
      .def("statistics", statistics);
}

}  // namespace kiln::python
