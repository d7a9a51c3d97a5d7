#include "cli/bench.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/output.h"
#include "cli/bench_worker.h"
#include "cli/outputs.h"
#include "reference/reference.h"

namespace kiln::cli {
namespace {

using Json = nlohmann::ordered_json;

// What a peer library needs to run the same layer.
Json to_json(const conv::Tensor& w, const conv::Window& window, const conv::Epilogue& epilogue) {
  const auto list = [](const Dims& dims) { return std::vector(dims.begin(), dims.end()); };
  Json json = {{"weight", list(w.shape)},
               {"stride", list(window.stride)},
               {"pad_low", list(window.pad_low)},
               {"pad_high", list(window.pad_high)},
               {"dilation", list(window.dilation)},
               {"groups", window.groups},
               {"bias", epilogue.bias},
               {"scale", epilogue.scale},
               {"residual", epilogue.residual.has_value()},
               {"activation", to_string(epilogue.activation)}};
  if (epilogue.residual_after_activation) json["residual_after_activation"] = true;
  if (window.padding != conv::Padding::kZeros) json["padding_mode"] = to_string(window.padding);
  if (window.upsample.product() > 1) json["upsample"] = list(window.upsample);
  return json;
}

Json to_json(const conv::Problem& problem) {
  const conv::Tensor& x = problem.x;
  Json layers = Json::array({to_json(problem.w, problem.window, problem.epilogue)});
  if (const auto& second = problem.second) {
    layers.push_back(to_json(second->w, second->window, second->epilogue));
  }
  Json json = {{"pass", to_string(problem.pass)},
               {"input", std::vector(x.shape.begin(), x.shape.end())},
               {"dtype", problem.math == conv::MathMode::kAllowTf32
                             ? "tf32"
                             : to_string(conv::source_of(problem).type)},
               {"channels_last", x.strides[1] == 1 && x.shape[1] > 1},
               {"layers", layers}};
  if (conv::is_8_bit(problem)) {
    const conv::Quantization& scales = problem.quantization;
    json["output_dtype"] = to_string(conv::output_of(problem).type);
    json["quantization"] = {{"source_scale", scales.source_scale},
                            {"filter_scale", to_string(scales.filter_scale)},
                            {"residual_scale", scales.residual_scale},
                            {"output_scale", scales.output_scale},
                            {"amax", scales.amax}};
  }
  if (const auto& prologue = problem.prologue) {
    json["prologue"] = {{"a", prologue->a},
                        {"b", prologue->b},
                        {"per", to_string(prologue->per)},
                        {"activation", to_string(prologue->activation)}};
  }
  if (const auto& norm = problem.channel_norm) {
    json["channel_norm"] = {{"norm", to_string(norm->norm)},
                            {"weight", norm->weight},
                            {"bias", norm->bias},
                            {"activation", to_string(norm->activation)},
                            {"in_place", norm->in_place}};
  }
  if (const auto& statistics = problem.statistics) {
    json["statistics"] = {{"per", to_string(statistics->per)},
                          {"norm_groups", statistics->norm_groups},
                          {"affine", statistics->affine}};
  }
  if (const auto& derivative = problem.derivative) {
    json["derivative"] = {{"activation", to_string(derivative->activation)},
                          {"from_result", derivative->from_result},
                          {"a_and_b", derivative->a_and_b},
                          {"per", to_string(derivative->per)},
                          {"norm_groups", derivative->norm_groups},
                          {"affine", derivative->affine},
                          {"bias_gradient", derivative->bias_gradient}};
  }
  if (problem.norm_backward)
    json["norm_backward"] = {{"per", to_string(problem.norm_backward->per)}};
  return json;
}

// Prints each row as it comes, so that nothing is lost if the run is cut short.
class BenchReport {
 public:
  BenchReport(const BenchArguments& arguments, const std::vector<tools::Workload>& workloads)
      : arguments_(arguments), workloads_(workloads) {
    for (const tools::Workload& workload : workloads) {
      width_ = std::max(width_, label(workload).size() + (workload.problem.second ? 12 : 0));
    }
    std::error_code ignored;
    earlier_results_ = std::filesystem::file_size(arguments.save, ignored) > 0 && !ignored;
  }

  void add(std::size_t item, const Json& result) {
    const tools::Workload& workload = workloads_[item];
    Json row = {{"suite", workload.suite}, {"name", workload.name}, {"pass", workload.pass}};
    row.update(result);
    row["workload"] = to_json(workload.problem);
    const bool first = rows_.empty();
    const std::string line =
        (first ? "" : ",\n") + row.dump(-1, ' ', false, Json::error_handler_t::replace);
    rows_ += line;
    if (arguments_.json) {
      fmt::print("{}{}", first ? kOpening : "", line);
    } else {
      if (first) print_heading(row);
      print_row(label(workload), row);
    }
    std::fflush(stdout);
    if (row.contains("us")) earlier_results_ = false;
    save();
    failures_ += row["status"] == "wrong" || row["status"] == "failed" ? 1 : 0;
    for (const Json& candidate : row.value("candidates", Json::array())) {
      failures_ += candidate["status"] == "wrong" ? 1 : 0;
    }
  }

  [[nodiscard]] int finish() const {
    if (arguments_.json) fmt::print("{}", kClosing);
    if (failures_ == 0) return kSuccess;
    throw Error(ErrorCode::kKernelFailed, fmt::format("{} rows or candidates failed", failures_));
  }

 private:
  static constexpr std::string_view kOpening = "{\"format\": 1, \"rows\": [\n";
  static constexpr std::string_view kClosing = "\n]}\n";

  void save() const {
    if (arguments_.save.empty() || earlier_results_) return;
    write_output(arguments_.save, fmt::format("{}{}{}", kOpening, rows_, kClosing));
  }

  void print_heading(const Json& row) const {
    fmt::print("{:<{}} {:>10}{} {:>8} {:>6} {:>8}  kernel\n", row.value("device", ""), width_, "us",
               arguments_.tune ? "    untuned" : "", "TFLOP/s", "GB/s", "error");
  }

  void print_row(const std::string& name, const Json& row) const {
    fmt::print("{:<{}} ", name + " " + row.value("part", ""), width_ + 1);
    if (row.contains("us")) {
      fmt::print("{:9.2f}{} {:8.1f} {:6.0f} {:>8}  {}", row.value("us", 0.0),
                 arguments_.tune ? fmt::format("{:11.2f}", row.value("untuned_us", 0.0)) : "",
                 row.value("tflops", 0.0), row.value("gbps", 0.0),
                 row.contains("error") && row["error"].is_number()
                     ? fmt::format("{:.1e}", row.value("error", 0.0))
                     : "-",
                 row.value("kernel", ""));
    }
    if (row.contains("message")) {
      fmt::print("  {}: {}", row["status"] == "wrong" ? "WRONG" : "FAILED",
                 row.value("message", ""));
    }
    fmt::print("\n");
    for (const Json& candidate : row.value("candidates", Json::array())) {
      if (candidate["status"] == "ok") continue;
      fmt::print("  dropped {}: {}\n", candidate.value("name", ""), candidate.value("message", ""));
    }
  }

  const BenchArguments& arguments_;
  const std::vector<tools::Workload>& workloads_;
  std::size_t width_ = 24;
  std::string rows_;
  bool earlier_results_ = false;  // in the file, where they stay until a row has been timed
  int failures_ = 0;
};

}  // namespace

int bench(const BenchArguments& arguments) {
  require_at_least("--warmups", arguments.timing.warmups, 0);
  require_at_least("--runs", arguments.timing.runs, 1);
  require_at_least("--candidates", arguments.candidates, 0);
  require_at_least("--timeout", arguments.timeout, 1);
  BenchOptions options{.plan = arguments.plan.options(), .timing = arguments.timing};
  if (arguments.tune) {
    options.find = {.max_candidates = static_cast<std::size_t>(arguments.candidates),
                    .record = arguments.record};
  }
  const std::vector<tools::Workload> workloads = arguments.selection.load();
  if (!arguments.save.empty()) {
    check_output_file("--save", arguments.save, {arguments.selection.table});
  }
  BenchReport report(arguments, workloads);
  if (!arguments.in_process) warm_cache(workloads, options);
  tools::supervise({
      .items = workloads.size(),
      .work = [&](auto& worker,
                  const auto& items) { run_benchmarks(workloads, items, options, worker); },
      .on_report = [&](std::size_t item,
                       std::string_view text) { report.add(item, Json::parse(text)); },
      .on_lost =
          [&](std::size_t item, std::string_view part, std::string_view cause) {
            report.add(item, {{"part", part}, {"status", "failed"}, {"message", cause}});
          },
      .timeout = std::chrono::seconds(arguments.timeout),
      .in_process = arguments.in_process,
  });
  return report.finish();
}

void BenchArguments::declare(Command& command) {
  selection.declare(command);
  plan.declare(command);
  command.optional("--candidates", &candidates, "How many are timed when tuning; 0 for all")
      .optional("--warmups", &timing.warmups, "Graph replays that are thrown away")
      .optional("--runs", &timing.runs, "Graph replays whose median is reported")
      .optional("--timeout", &timeout, "Seconds after which a row counts as hung")
      .optional("--in-process", &in_process, "Use no worker process, as for a profiler")
      .optional("--json", &json, "Print JSON, one row a line")
      .optional("--save", &save, "Keep the JSON in this file too, whole after each row")
      .excludes({"--timeout"}, "--in-process");
}

void add_bench(Command root) {
  Command command = root.subcommand("bench", "Time and check the convolutions of a workload table");
  BenchArguments& arguments = command.runs(bench);
  arguments.declare(command);
  command.optional("--tune", &arguments.tune, "Time the candidates first, and record nothing")
      .needs({"--candidates"}, "--tune");
}

}  // namespace kiln::cli
