#include "launch/program.h"

#include <fmt/format.h>

#include "base/process.h"
#include "base/text.h"
#include "base/trace.h"
#include "kiln/log.h"
#include "store/image.h"

namespace kiln {

Program::Program(std::shared_ptr<Services> services, KernelPack pack, const KernelData& data,
                 bool fresh)
    : services_(std::move(services)),
      pack_(std::move(pack)),
      data_(data),
      signature_(data.spec),
      geometry_rule_(data),
      label_(fmt::format("kernel '{}'", printable(data.spec.name))),
      fresh_(fresh) {}

Program::~Program() {
  for (const Loaded* at = loaded_; at != nullptr;) delete std::exchange(at, at->next);
}

CompiledKernel Program::code(Arch arch) {
  const auto known = [&] {
    return std::ranges::find(code_, arch, &std::pair<Arch, CompiledKernel>::first);
  };
  {
    const std::lock_guard lock(table_mutex());
    if (const auto found = known(); found != code_.end()) return found->second;
  }
  CompiledKernel resolved = services_->resolver.compile(pack_, spec().name, arch);
  const std::lock_guard lock(table_mutex());
  if (const auto found = known(); found != code_.end()) return found->second;
  return code_.emplace_back(arch, std::move(resolved)).second;
}

std::size_t Program::contexts() const {
  std::size_t count = 0;
  for (const Loaded* at = loaded_; at != nullptr; at = at->next) ++count;
  return count;
}

const driver::Function& Program::load(const driver::Context& context) {
  const driver::Device& device = driver::current_device();
  const CompiledKernel compiled = code(device.info.arch);
  const int version = driver::api().version;
  check_ptx_version(*compiled.image, version / 1000, version % 1000 / 10, pack_.origin());
  const int cap = image_format(*compiled.image) == ImageFormat::kCubin ? 0 : spec().max_registers;

  const auto mutex = services_->load_mutex(context);
  const std::lock_guard lock(*mutex);
  if (const driver::Function* known = find(context)) return *known;

  const TraceRange range(*options().nvtx, "load", spec().name);
  const driver::RelaxedCapture relaxed;
  const std::string name = fmt::format("{} of {}", label_, pack_.origin());
  driver::Function function(services_->module(compiled, cap, fresh_, name, context, device),
                            compiled.symbol, label_, device);
  check_signature(spec(), function.param_sizes(), pack_.origin());
  log(LogLevel::kDebug, fmt::format("loaded {} into context {}", name, context.id));

  auto* node = new Loaded{context.id, std::move(function), loaded_};
  while (!loaded_.compare_exchange_weak(node->next, node)) {
  }
  return node->function;
}

}  // namespace kiln
