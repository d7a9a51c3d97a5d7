#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/output.h"
#include "base/text.h"
#include "cli/conv_inputs.h"
#include "cli/outputs.h"
#include "cli/selection.h"
#include "cli/value_range.h"
#include "verify/compile.h"
#include "verify/device_data.h"

namespace kiln::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Json = nlohmann::ordered_json;

// Every output is checked up to about a second of one core's work.
constexpr double kReferenceBudget = 2e9;
// Stands for the id of whichever tensor the pass writes.
constexpr OperandId kMainOutput = 0;

struct ConvArguments {
  ConvInputs inputs;
  PlanArguments plan;
  std::string output;
  std::string device = "gpu";
  std::string target;
  bool tune = false;
  bool verify = false;
  bool time = false;
  bool explain = false;
  bool json = false;
};

// One fact at a time, as a line of text now or as JSON at the end.
class Report {
 public:
  explicit Report(bool json) : json_(json) {}

  void add(std::string_view label, std::string_view text, const Json& fields) {
    fields_.update(fields);
    if (!json_) fmt::print("{:<10}{}\n", label, text);
  }
  void finish() const {
    if (json_) fmt::print("{}\n", fields_.dump(2, ' ', false, Json::error_handler_t::replace));
  }

 private:
  bool json_;
  Json fields_ = Json::object();
};

double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

// Plans and compiles, and loads too if there is a stream.
conv::Plan prepare(KernelManager& manager, const conv::Problem& problem,
                   const ConvArguments& arguments, std::optional<Stream> stream, Report& report) {
  conv::PlanOptions options = arguments.plan.options();
  if (arguments.tune) options.tune = true;
  if (!stream) {
    options.device = parse_option("--target", arguments.target, DeviceInfo::named);
    options.tune = false;
  }
  const Clock::time_point start = Clock::now();
  conv::Plan plan(manager, problem, options);
  tools::CompileBatch batch(manager);
  batch.add(plan);
  batch.wait({}, true);
  if (stream) plan.preload(*stream);
  const double milliseconds = milliseconds_since(start);

  const DeviceInfo& device = plan.device();
  report.add("device", fmt::format("{} ({})", device.name, device.arch.name()),
             {{"device", device.name}, {"arch", device.arch.name()}});
  report.add("kernel", plan.name(),
             {{"kernel", plan.name()}, {"workspace", plan.workspace_size()}});
  if (arguments.explain) report.add("plan", trim(plan.describe()), {{"plan", plan.describe()}});
  const Statistics counts = manager.statistics();
  report.add(counts.compiles > 0 ? "compile" : "warm",
             fmt::format("{:.1f} ms ({} compiled, {} from the disk cache, {} from packs)",
                         milliseconds, counts.compiles, counts.disk_hits, counts.pack_hits),
             {{"prepare_ms", milliseconds}, {"compiles", counts.compiles}});
  return plan;
}

tools::Outputs run_on_cpu(const tools::HostData& data, const ConvArguments& arguments,
                          Report& report) {
  if (!arguments.target.empty()) {
    KernelManager manager;
    prepare(manager, data.call.problem, arguments, std::nullopt, report);
  }
  const Clock::time_point start = Clock::now();
  tools::Outputs outputs = data.expected();
  const double milliseconds = milliseconds_since(start);
  report.add("cpu", fmt::format("the reference took {:.0f} ms; nothing was launched", milliseconds),
             {{"launched", false}, {"reference_ms", milliseconds}});
  return outputs;
}

// New, since process ids repeat, and private like a reproducer, since it holds the user's data.
std::filesystem::path make_mismatch_folder(const KernelManager& manager) {
  constexpr unsigned kOwnerOnly = 0700;
  const std::filesystem::path parent = manager.options().dump_dir.value_or("");
  make_folders(parent, kOwnerOnly);
  for (int taken = 0;; ++taken) {
    std::filesystem::path folder = parent / fmt::format("kiln-mismatch-{}", getpid());
    if (taken > 0) folder += fmt::format("-{}", taken);
    if (mkdir(folder.c_str(), kOwnerOnly) == 0) return folder;
    if (errno != EEXIST) throw_file_error("save the mismatch in", folder, errno);
  }
}

// Why a kernel that did no sums could match the reference too; empty if it couldn't.
std::string_view why_vacuous(const tools::HostTensor& output, const tools::Expectation& expectation,
                             const ConvArguments& arguments) {
  if (output.bytes() == 0) return "is empty";
  if (expectation.all_zero()) return arguments.inputs.fill == "zeros" ? "" : "is all zeros";
  return has_ordinary_value(output) ? "" : "holds only zeros, infinities and NaNs";
}

void verify(const tools::HostData& data, const tools::DeviceData& device, const conv::Plan& plan,
            const KernelManager& manager, const ConvArguments& arguments, Report& report) {
  const tools::Expectation expectation(data, kReferenceBudget);
  const tools::Verdict verdict =
      device.check(expectation, plan.workspace_size(), tools::accuracy_of(plan.name()));
  const tools::HostTensor output = device.output();
  const std::string_view vacuous = why_vacuous(output, expectation, arguments);
  const bool verified = verdict.ok() && vacuous.empty();
  report.add("check", verdict.describe(),
             {{"verified", verified},
              {"checked", verdict.checked},
              {"wrong", verdict.wrong},
              {"error", verdict.relative_error}});
  if (verified) return;
  report.finish();
  if (verdict.ok()) {
    check_result_range(data, output);
    throw Error(
        ErrorCode::kInvalidArgument,
        fmt::format("the right result {}, so the check proves nothing; try other inputs", vacuous));
  }
  const std::filesystem::path folder = make_mismatch_folder(manager);
  data.save(folder, device.outputs());
  throw Error(ErrorCode::kKernelFailed,
              fmt::format("{}: {}; the problem and its tensors are in {}", plan.name(),
                          verdict.describe(), folder.string()));
}

tools::Outputs run_on_gpu(const tools::HostData& data, const ConvArguments& arguments,
                          Report& report) {
  if (device_count() == 0) {
    throw Error(ErrorCode::kNoDriver, "found no GPU; --device cpu runs the reference instead");
  }
  const conv::Problem& problem = data.call.problem;
  KernelManager manager;
  const OwnedStream stream;
  const conv::Plan plan = prepare(manager, problem, arguments, stream, report);
  const std::size_t workspace = plan.workspace_size();
  const std::size_t sets =
      arguments.time ? tools::sets_for_timing(tools::tensor_bytes(problem)) : 1;
  DeviceBuffer memory;
  const tools::DeviceData device(data, {.workspace = workspace, .sets = sets}, memory, stream);
  device.reset(workspace);
  plan.execute(device.operands(workspace), stream, device.execute_options());
  tools::Outputs outputs = device.outputs();
  if (arguments.verify) verify(data, device, plan, manager, arguments, report);
  if (arguments.time && conv::output_of(problem).span_bytes() > 0) {
    const double us = device.time(plan);
    const double tflops = 2e-6 * tools::multiply_adds(problem) / us;
    report.add("time", fmt::format("{:.2f} us, {:.1f} TFLOP/s", us, tflops),
               {{"us", us}, {"tflops", tflops}});
  }
  return outputs;
}

std::vector<OperandFile> output_files(const ConvArguments& arguments) {
  std::vector<OperandFile> files = arguments.inputs.outputs();
  files.insert(files.begin(), {kMainOutput, "--output", arguments.output});
  std::erase_if(files, [](const OperandFile& file) { return file.path.empty(); });
  return files;
}

void check_output_files(std::span<const OperandFile> files, const ConvInputs& inputs) {
  std::map<std::filesystem::path, std::string> options;
  for (const auto& [id, option, path] : files) {
    check_output_file(option, path, inputs.files());
    if (std::filesystem::is_character_file(path)) continue;  // such as /dev/null
    const auto [other, is_new] =
        options.emplace(std::filesystem::weakly_canonical(std::filesystem::absolute(path)), option);
    if (!is_new)
      throw UsageError(fmt::format("{} and {} name the same file", other->second, option));
  }
}

void save(std::span<const OperandFile> files, const tools::Outputs& results,
          const tools::HostData& data, const ConvInputs& inputs, Report& report) {
  std::vector<tools::Array> arrays;
  for (const OperandFile& file : files) {
    const tools::HostTensor& result =
        results.at(file.id == kMainOutput ? output_of(data.call).id : file.id);
    check_result_range(data, result);
    arrays.push_back(inputs.to_array(result));
  }
  Outputs outputs;
  for (std::size_t i = 0; i < files.size(); ++i)
    outputs.add(files[i].path, tools::format_npy(arrays[i]));
  outputs.commit();
  for (std::size_t i = 0; i < files.size(); ++i) {
    std::string key = files[i].option.substr(2);
    std::ranges::replace(key, '-', '_');
    Json fields = {{key, files[i].path}};
    if (files[i].id == kMainOutput) fields["shape"] = arrays[i].shape;
    report.add("output",
               fmt::format("{}: {} ({})", files[i].path, to_string(arrays[i].type),
                           fmt::join(arrays[i].shape, ", ")),
               fields);
  }
}

void check_usage(const ConvArguments& arguments) {
  const bool on_cpu = arguments.device == "cpu";
  if (!on_cpu && arguments.device != "gpu") {
    throw UsageError("--device must be gpu or cpu, not " + quote(arguments.device));
  }
  if (!on_cpu && !arguments.target.empty()) throw UsageError("--target needs --device cpu");
  if (on_cpu && (arguments.verify || arguments.time || arguments.tune)) {
    throw UsageError(
        "--device cpu launches no kernel, so there is nothing to verify, time or tune");
  }
  if (on_cpu && arguments.target.empty() &&
      (arguments.explain || !arguments.plan.algorithm.empty() || arguments.plan.runtime_shapes)) {
    throw UsageError(
        "--device cpu makes no plan, so --explain, --algorithm and --runtime-shapes need --target");
  }
  const ConvInputs& inputs = arguments.inputs;
  if (!(inputs.expression + inputs.fusions.prologue.expression).empty() &&
      (on_cpu || arguments.verify)) {
    throw Error(ErrorCode::kUnsupported,
                "the reference can't evaluate an --expression or a --prologue-expression, for "
                "--verify or --device cpu");
  }
  if (!inputs.fill.empty() || arguments.verify || arguments.time) return;
  if (output_files(arguments).empty()) {
    throw UsageError("--output is required, unless --verify, --time or --fill is given");
  }
  inputs.fusions.check_results_are_saved();
  inputs.gradients.check_results_are_saved();
}

int convolve(const ConvArguments& arguments) {
  check_usage(arguments);
  const std::vector<OperandFile> files = output_files(arguments);
  check_output_files(files, arguments.inputs);
  const tools::HostData data = arguments.inputs.load();
  Report report(arguments.json);
  report.add("problem", describe(data.call.problem), {{"problem", describe(data.call.problem)}});
  const tools::Outputs results = arguments.device == "cpu" ? run_on_cpu(data, arguments, report)
                                                           : run_on_gpu(data, arguments, report);
  if (arguments.verify) check_result_range(data, results.at(output_of(data.call).id));
  save(files, results, data, arguments.inputs, report);
  report.finish();
  return kSuccess;
}

}  // namespace

void add_conv(Command root) {
  Command command =
      root.subcommand("conv", "Run a convolution or one of its gradients on .npy files");
  ConvArguments& arguments = command.runs(convolve);
  command.optional("-o,--output", &arguments.output, "Where the result goes, as .npy");
  arguments.inputs.declare(command);
  arguments.plan.declare(command);
  command.optional("--device", &arguments.device, "gpu, or cpu for the reference")
      .optional("--target", &arguments.target,
                "With --device cpu: also plan and compile for this GPU")
      .optional("--tune", &arguments.tune, "Time the candidates, and record the winner")
      .optional("--verify", &arguments.verify, "Compare with the reference")
      .optional("--time", &arguments.time, "Measure the kernels")
      .optional("--explain", &arguments.explain, "Show the plan, and why other algorithms lost")
      .optional("--json", &arguments.json, "Print JSON");
}

}  // namespace kiln::cli
