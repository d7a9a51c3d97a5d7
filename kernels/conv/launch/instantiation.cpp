#include "conv/launch/instantiation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <unordered_map>

#include "conv/launch/embedded.h"
#include "conv/launch/plan_mutex.h"

namespace kiln::conv {
namespace {

using device::kAxes;
using device::kRuntime;

// A stride of 1 stays compiled in: it is what makes accesses contiguous.
void leave_to_run_time(device::Strides& strides, const Request& request) {
  const auto leave = [&](device::Extent& stride) {
    if (stride != 1 || request.any_strides) stride = kRuntime;
  };
  strides.outer = kRuntime;
  leave(strides.channel);
  for (int axis = 0; axis < kAxes; ++axis) {
    leave(strides.spatial[axis]);
    if (axis >= request.shape.rank) strides.spatial[axis] = 0;
  }
}

device::Extents compiled_extents(const Request& request) {
  device::Extents extents = request.shape.extents;
  if (!request.runtime_shapes) return extents;
  const int rank = request.shape.rank;
  extents.batch = kRuntime;
  std::fill_n(extents.x, rank, kRuntime);
  std::fill_n(extents.y, rank, kRuntime);
  for (auto* strides : {&extents.x_strides, &extents.y_strides, &extents.z_strides}) {
    leave_to_run_time(*strides, request);
  }
  return extents;
}

device::Shape compiled_shape(const Request& request) {
  device::Shape shape = request.shape;
  shape.extents = compiled_extents(request);
  return shape;
}

std::string expression_member(std::string_view name, std::string_view type,
                              std::initializer_list<std::string_view> arguments,
                              const std::string& expression) {
  if (expression.empty()) return {};
  const std::string real = fmt::format("RealOf<{}> ", type);
  return fmt::format("  static KILN_INLINE {0}{1}({0}{2}) {{\n    return (\n{3}\n    );\n  }}\n",
                     real, name, fmt::join(arguments, ", " + real), expression);
}

// The members that only some layers have. In a pair, the norm and the statistics are the second's.
std::string optional_members(const Request& request) {
  std::string text =
      expression_member("expression", "Out", {"v", "coefficient"}, request.expression);
  const auto add = [&](std::string_view name, const auto& part) {
    if (!part) return;
    text +=
        fmt::format("  static constexpr {0}Config k{0} = {1};\n", name, initialiser(part->config));
  };
  add("Prologue", request.prologue);
  if (request.prologue) {
    text += expression_member("prologue_expression", "In", {"x", "a", "b", "coefficient"},
                              request.prologue->expression);
  }
  if (request.second) return text;
  add("ChannelNorm", request.channel_norm);
  add("Statistics", request.statistics);
  add("Derivative", request.derivative);
  add("NormBackward", request.norm_backward);
  return text;
}

std::string layer(std::string_view name, std::string_view last, const Request& request,
                  std::string_view kernel, std::string_view config) {
  return fmt::format(R"(struct {} {{
  using Last = {};
  using In = {};
  using Out = {};
  using ChannelVector = {};
  static constexpr Shape kShape = {};
  static constexpr EpilogueConfig kEpilogue = {};
  static constexpr {}::Config kConfig = {};
{}}};
)",
                     name, last, element_of(request.type).device_type,
                     element_of(request.out.view.type).device_type,
                     element_of(request.vector_type).device_type,
                     initialiser(compiled_shape(request)), initialiser(request.epilogue), kernel,
                     config, optional_members(request));
}

// Such as "fwd_f16_x8x64x56x56_w64x64x3x3", with N for a size that is read at run time. As the name
// of the kernel's template argument, it shows in profiles.
std::string layer_name(const Request& request) {
  const device::Shape& shape = request.shape;
  const device::Extents extents = compiled_extents(request);
  const bool bias = shape.pass == device::Pass::kBackwardBias;
  const auto size = [](i64 value) { return value == kRuntime ? "N" : std::to_string(value); };
  std::string input = fmt::format("{}{}x{}", bias ? 'y' : 'x', size(extents.batch),
                                  shape.groups * (bias ? shape.k : shape.c));
  std::string filter = fmt::format("_w{}x{}", shape.groups * shape.k, shape.c);
  for (int axis = shape.rank - 1; axis >= 0; --axis) {
    input += "x" + size((bias ? extents.y : extents.x)[axis]);
    filter += "x" + size(shape.axes[axis].filter);
  }
  return fmt::format("{}_{}_{}{}", to_string(static_cast<Pass>(shape.pass)),
                     request.tf32 ? "tf32" : to_string(request.type), input, bias ? "" : filter);
}

void add_included(std::string_view text, std::map<std::string, std::string>& headers) {
  constexpr std::string_view kDirective = "#include \"";
  for (auto at = text.find(kDirective); at != std::string_view::npos;
       at = text.find(kDirective, at)) {
    at += kDirective.size();
    const std::string_view name = text.substr(at, text.find('"', at) - at);
    const auto files = embedded_files();
    const auto file = std::ranges::find(files, name, &EmbeddedFile::name);
    if (file != files.end() && headers.try_emplace(std::string(name), file->text).second) {
      add_included(file->text, headers);
    }
  }
}

}  // namespace

std::string define_wgmma(int columns) { return fmt::format("KILN_DEFINE_WGMMA({})", columns); }

std::string define_register_wgmma(int columns) {
  const int a = 3 + columns / 2;  // the asm operand that follows the accumulators
  return fmt::format(R"(KILN_DEFINE_REGISTER_WGMMA({}, "%{},%{},%{},%{}"))", columns, a, a + 1,
                     a + 2, a + 3);
}

Instantiation instantiate(const KernelTemplate& kernel, const Request& request) {
  std::string layers;
  if (request.second) {
    layers = layer("Second", "Second", request.second_half(), kernel.name,
                   kernel.second_config.empty() ? kernel.config : kernel.second_config);
  }
  const std::string name = layer_name(request);
  layers += layer(name, request.second ? "Second" : name, request, kernel.name, kernel.config);
  layers += fmt::format("using Layer = {};\n", name);
  return {std::string(kernel.name),
          fmt::format("#include \"{}\"\n{}\nnamespace kiln::device {{\n{}}}\n", kernel.header,
                      kernel.preamble, layers)};
}

KernelPack make_pack(std::string text, std::vector<KernelSpec> kernels) {
  // --minimal leaves out textures and the device runtime, and a fifth of the compile time.
  Source source{
      .text = std::move(text),
      .name = "convolution.cu",
      .options = {"-std=c++20", "--minimal", "-Xptxas=-warn-spills", "-Xptxas=-warn-lmem-usage"}};
  add_included(source.text, source.headers);
  return KernelPack::from_source(std::move(source), std::move(kernels));
}

KernelPack make_pack(const Instantiation& instantiation) {
  const auto make = [&] {
    return make_pack(instantiation.text,
                     {{.name = instantiation.name,
                       .entry = fmt::format("kiln::device::{}::kernel<kiln::device::Layer>",
                                            instantiation.name)}});
  };
  if (!instantiation.serves_many_sizes) return make();

  // Every new size asks for the same pack, whose headers would otherwise be copied and hashed anew.
  using Packs = std::unordered_map<std::string, KernelPack>;
  constexpr std::size_t kMaxPacks = 512;
  static constinit Packs* packs = nullptr;  // guarded by plan_mutex(), and never destroyed
  const std::string key = instantiation.name + instantiation.text;
  Packs dropped;
  std::unique_lock lock(plan_mutex());
  if (packs == nullptr) packs = new Packs;
  if (const auto known = packs->find(key); known != packs->end()) return known->second;
  lock.unlock();
  const KernelPack made = make();
  lock.lock();
  if (packs->size() == kMaxPacks) packs->swap(dropped);
  return packs->try_emplace(key, made).first->second;
}

}  // namespace kiln::conv
