#include "kiln/conv.h"

#include <mutex>

#include "conv_problem.h"

struct kiln_conv_plan {
  kiln::conv::Plan plan;
  std::vector<kiln::c::OperandField> fields = kiln::c::fields_of(plan.problem());
  mutable std::once_flag described{};
  mutable std::string description{};
};

struct kiln_conv_results {
  std::vector<kiln::conv::FindResult> list;
};

namespace kiln::c {
namespace {

static_assert(static_cast<int>(conv::FindResult::Status::kFailed) == KILN_CONV_RESULT_FAILED);

conv::PlanOptions to_options(const kiln_conv_options* pointer) {
  const kiln_conv_options given = read(pointer, "options");
  conv::PlanOptions options{.deterministic = given.deterministic != 0,
                            .contain_nan = given.contain_nan != 0,
                            .algorithm = given.algorithm != nullptr ? given.algorithm : "",
                            .tune = to_switch(given.tune, "tune"),
                            .runtime_shapes = given.runtime_shapes != 0,
                            .stream = given.stream};
  if (given.workspace_limit != nullptr) options.workspace_limit = *given.workspace_limit;
  if (given.device != nullptr) options.device = DeviceInfo::named(given.device);
  return options;
}

conv::Scalars to_scalars(const kiln_conv_scalars* pointer) {
  const kiln_conv_scalars given =
      read(pointer, "scalars", offsetof(kiln_conv_scalars, prologue_coefficient));
  conv::Scalars scalars;
  if (given.alpha != nullptr) scalars.alpha = *given.alpha;
  if (given.beta != nullptr) scalars.beta = *given.beta;
  if (given.gamma != nullptr) scalars.gamma = *given.gamma;
  if (given.coefficient != nullptr) scalars.coefficient = *given.coefficient;
  if (given.prologue_coefficient != nullptr)
    scalars.prologue_coefficient = *given.prologue_coefficient;
  if (given.norm_coefficient != nullptr) scalars.norm_coefficient = *given.norm_coefficient;
  if (given.epsilon != nullptr) scalars.epsilon = *given.epsilon;
  if (given.derivative_coefficient != nullptr)
    scalars.derivative_coefficient = *given.derivative_coefficient;
  if (given.output_scale != nullptr) scalars.output_scale = *given.output_scale;
  return scalars;
}

conv::Sizes to_sizes(const kiln_conv_sizes* pointer) {
  const kiln_conv_sizes given = read(pointer, "sizes");
  return {to_tensor(given.x), to_tensor(given.y), to_optional_tensor(given.residual)};
}

const conv::Plan& plan_of(const kiln_conv_plan* handle) { return required(handle, "plan").plan; }

}  // namespace
}  // namespace kiln::c

namespace c = kiln::c;
namespace conv = kiln::conv;

kiln_status kiln_conv_plan_create(kiln_manager* manager, const kiln_conv_problem* problem,
                                  const kiln_conv_options* options, kiln_conv_plan** plan) {
  return c::create(plan, [&] {
    return conv::Plan(c::manager_of(manager), c::to_problem(problem), c::to_options(options));
  });
}

void kiln_conv_plan_destroy(kiln_conv_plan* plan) { delete plan; }

kiln_status kiln_conv_plan_workspace_size(const kiln_conv_plan* plan, const kiln_conv_sizes* sizes,
                                          size_t* bytes) {
  return c::guarded([&] {
    const conv::Plan& self = c::plan_of(plan);
    c::required(bytes, "bytes") =
        sizes != nullptr ? self.workspace_size(c::to_sizes(sizes)) : self.workspace_size();
  });
}

kiln_status kiln_conv_plan_preload(const kiln_conv_plan* plan, kiln_stream stream) {
  return c::guarded([&] { c::plan_of(plan).preload(stream); });
}

kiln_status kiln_conv_plan_compile_async(const kiln_conv_plan* plan, const kiln_conv_sizes* sizes) {
  int32_t ready = 0;
  return kiln_conv_plan_ready(plan, sizes, &ready);
}

kiln_status kiln_conv_plan_ready(const kiln_conv_plan* plan, const kiln_conv_sizes* sizes,
                                 int32_t* ready) {
  return c::guarded([&] {
    const conv::Sizes other = sizes != nullptr ? c::to_sizes(sizes) : conv::Sizes{};
    c::required(ready, "ready") = c::plan_of(plan).ready(sizes != nullptr ? &other : nullptr);
  });
}

kiln_status kiln_conv_plan_execute(const kiln_conv_plan* plan, const kiln_conv_operands* operands,
                                   kiln_stream stream) {
  return c::guarded([&] {
    const kiln_conv_operands given = c::read_operands(operands);
    const conv::Plan& self = c::plan_of(plan);
    std::optional<conv::Sizes> sizes;
    if (given.sizes != nullptr) sizes = c::to_sizes(given.sizes);
    self.execute(c::to_operands(given, plan->fields), stream,
                 {c::to_scalars(given.scalars), c::to_scalars(given.second_scalars),
                  sizes ? &*sizes : nullptr});
  });
}

const char* kiln_conv_plan_name(const kiln_conv_plan* plan) {
  return plan != nullptr ? plan->plan.name().c_str() : "";
}

kiln_status kiln_conv_plan_describe(const kiln_conv_plan* plan, const char** text) {
  return c::guarded([&] {
    const conv::Plan& self = c::plan_of(plan);
    std::call_once(plan->described, [&] { plan->description = self.describe(); });
    c::required(text, "text") = plan->description.c_str();
  });
}

kiln_status kiln_conv_rank(kiln_manager* manager, const kiln_conv_problem* problem,
                           const kiln_conv_options* options, kiln_conv_results** results) {
  return c::create(results, [&] {
    const conv::PlanOptions allowed = c::to_options(options);
    const kiln::DeviceInfo& device =
        allowed.device ? *allowed.device : c::manager_of(manager).device(allowed.stream);
    std::vector<conv::FindResult> list;
    for (conv::Candidate& candidate : conv::rank(c::to_problem(problem), device, allowed)) {
      list.push_back({.candidate = std::move(candidate)});
    }
    return list;
  });
}

kiln_status kiln_conv_find(kiln_manager* manager, const kiln_conv_problem* problem,
                           const kiln_conv_options* options,
                           const kiln_conv_find_options* find_options,
                           kiln_conv_results** results) {
  return c::create(results, [&] {
    const conv::PlanOptions allowed = c::to_options(options);
    const kiln_conv_find_options given = c::read(find_options, "find_options");
    const conv::Problem layer = c::to_problem(problem);
    conv::FindOptions how{.stream = allowed.stream, .record = given.forget == 0};
    kiln::Operands operands;
    if (given.operands != nullptr) {
      operands = c::to_operands(c::read_operands(given.operands), c::fields_of(layer));
      how.operands = &operands;
    }
    if (given.max_candidates != 0) how.max_candidates = given.max_candidates;
    return conv::find(c::manager_of(manager), layer, allowed, how);
  });
}

void kiln_conv_results_destroy(kiln_conv_results* results) { delete results; }

size_t kiln_conv_results_count(const kiln_conv_results* results) {
  return results != nullptr ? results->list.size() : 0;
}

kiln_status kiln_conv_results_get(const kiln_conv_results* results, size_t index,
                                  kiln_conv_result* result) {
  return c::guarded([&] {
    if (index >= c::required(results, "results").list.size()) c::refuse("index", "is past the end");
    const auto& [candidate, status, message, microseconds] = results->list[index];
    c::write(result,
             {0, candidate.name.c_str(), candidate.algorithm.c_str(), message.c_str(),
              candidate.estimated_us, microseconds, candidate.workspace, static_cast<int>(status),
              candidate.deterministic, candidate.spreads_nan,
              candidate.math == conv::MathMode::kAllowTf32},
             "result");
  });
}
