#include <fmt/format.h>

#include <algorithm>

#include "problem.h"

namespace kiln::python {
namespace {

using conv::Tensor;

// The stride of an axis of size 1 means nothing.
bool same_layout(const Tensor& a, const Tensor& b) {
  if (a.type != b.type || a.shape != b.shape) return false;
  for (std::size_t axis = 0; a.shape.product() != 0 && axis < a.shape.size(); ++axis) {
    if (a.shape[axis] != 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

std::string describe(const Tensor& tensor) {
  return fmt::format("{} {} with strides {}", to_string(tensor.type), to_string(tensor.shape),
                     to_string(tensor.strides));
}

// A gradient goes by the name of the tensor that it is the gradient of.
std::string_view keyword_of(const conv::OperandInfo& operand) {
  switch (operand.id) {
    case conv::kX: return "x";
    case conv::kW: return "w";
    case conv::kY: return "y";
    case conv::kBias: return "bias";
    case conv::kZ: return "residual";
    case conv::kZ1: return "residual1";
    default: return operand.name;
  }
}

std::vector<conv::OperandInfo> keywords_of(const conv::Problem& problem) {
  std::vector<conv::OperandInfo> operands = conv::operands_of(problem);
  for (conv::OperandInfo& operand : operands) operand.name = keyword_of(operand);
  return operands;
}

struct BoundPlan : conv::Plan {
  using Plan::Plan;
  std::vector<conv::OperandInfo> operands = keywords_of(problem());
};

// The operands of one execution. Arrays are checked against the plan, and addresses are trusted.
class Call {
 public:
  Call(const BoundPlan& plan, const nb::kwargs& operands, nb::handle stream)
      : plan_(plan), arrays_(stream), sizes_(sizes_of(plan.problem())) {
    for (const auto [name, object] : operands) add(nb::cast<std::string_view>(name), object);
    for (const auto& [operand, actual] : followers_) check(*operand, resized(*operand), actual);
  }

  [[nodiscard]] const Operands& operands() const { return operands_; }
  [[nodiscard]] const conv::Sizes* sizes() const { return resized_ ? &sizes_ : nullptr; }
  [[nodiscard]] const CallStreams& streams() const { return arrays_.streams(); }

 private:
  static conv::Sizes sizes_of(const conv::Problem& problem) {
    const auto& second = problem.second;
    return {problem.x, second ? second->y : problem.y,
            (second ? second->epilogue : problem.epilogue).residual};
  }

  static void check(const conv::OperandInfo& operand, const Tensor& expected,
                    const Tensor& actual) {
    if (same_layout(actual, expected)) return;
    refuse(fmt::format("the plan's {} is {}, but the array is {}", operand.name, describe(expected),
                       describe(actual)));
  }

  [[nodiscard]] const conv::OperandInfo& find(std::string_view name) const {
    const auto found = std::ranges::find(plan_.operands, name, &conv::OperandInfo::name);
    if (found != plan_.operands.end()) return *found;
    std::string names;
    for (const conv::OperandInfo& operand : plan_.operands)
      names += fmt::format("{}, ", operand.name);
    refuse(fmt::format("the plan has no operand '{}'; it takes {}and a workspace: {}", name, names,
                       conv::describe(plan_.problem())));
  }

  // Null unless the operand is one of those that may have other sizes than the plan's.
  Tensor* size_for(OperandId id) {
    if (id == conv::kX) return &sizes_.x;
    if (id == conv::kY) return &sizes_.y;
    return id == (plan_.problem().second ? conv::kZ1 : conv::kZ) ? &*sizes_.residual : nullptr;
  }

  // Further tensors are like the output or the incoming gradient, and a vector for each image
  // follows the batch.
  [[nodiscard]] Tensor resized(const conv::OperandInfo& operand) const {
    const Tensor& output = plan_.operands[0].id == conv::kDx ? sizes_.x : sizes_.y;
    if (operand.id == conv::kSourceRaw || operand.id == conv::kRawGradient)
      return plan_.problem().pass == conv::Pass::kForward ? sizes_.x : sizes_.y;
    if (operand.tensor.shape.size() > 2) return output;
    Tensor vectors = operand.tensor;
    vectors.shape[0] = sizes_.y.shape[0];
    return vectors;
  }

  void add(std::string_view name, nb::handle object) {
    if (object.is_none()) return;
    if (name == "workspace") return add_workspace(object);
    const conv::OperandInfo& operand = find(name);
    if (PyLong_Check(object.ptr())) {
      operands_.set(operand.id, static_cast<unsigned long long>(to_integer(object, name)));
      return;
    }
    const Array array = arrays_.read(object, name);
    if (operand.role != Role::kInput && array.read_only) {
      refuse(fmt::format("the plan writes '{}', but the array is read-only", name));
    }
    operands_.set(operand.id, array.address);
    Tensor actual = to_tensor(array, name);
    if (actual.shape.empty()) actual = {actual.type, {1}, {1}};  // as a scale often is
    if (Tensor* size = size_for(operand.id)) {
      if (same_layout(actual, *size)) return;
      *size = actual;
      resized_ = true;
    } else if (operand.id != conv::kW && operand.id != conv::kW1 &&
               operand.tensor.shape.size() >= 2) {
      followers_.emplace_back(&operand, actual);
    } else {
      check(operand, operand.tensor, actual);
    }
  }

  void add_workspace(nb::handle object) {
    const Array array = arrays_.read(object, "workspace");
    if (array.read_only || !array.is_dense()) refuse("the workspace must be dense and writable");
    operands_.workspace(array.address, array.count() * array.item_bytes);
  }

  const BoundPlan& plan_;
  ArrayReader arrays_;
  Operands operands_;
  conv::Sizes sizes_;
  bool resized_ = false;
  // These can be checked only once the activations' sizes are known.
  std::vector<std::pair<const conv::OperandInfo*, Tensor>> followers_;
};

void execute(const BoundPlan& plan, nb::handle given_stream, nb::handle scalars, nb::handle second,
             const nb::kwargs& operands) {
  const Call call(plan, operands, given_stream);
  const conv::ExecuteOptions options{to_scalars(scalars), to_scalars(second), call.sizes()};
  call.streams().run([&](Stream stream) { plan.execute(call.operands(), stream, options); });
}

std::size_t workspace_size(const BoundPlan& plan, const nb::kwargs& operands) {
  const Call call(plan, operands, nb::none());
  return call.sizes() != nullptr ? plan.workspace_size(*call.sizes()) : plan.workspace_size();
}

void construct(BoundPlan* self, nb::handle problem, nb::handle given_options, nb::handle manager,
               nb::handle stream) {
  conv::PlanOptions options = to_plan_options(given_options);
  options.stream = to_stream(stream);
  without_gil([&, &owner = to_manager(manager), read = to_problem(problem)] {
    new (self) BoundPlan(owner, read, options);
  });
}

void compile_async(const std::vector<BoundPlan>& plans, nb::handle given_manager,
                   nb::handle given) {
  without_gil([&, &manager = to_manager(given_manager), stream = to_stream(given)] {
    const Arch arch = manager.device(stream).arch;
    for (const conv::Plan& plan : plans) {
      for (const auto& [pack, name] : plan.kernels()) manager.compile_async(pack, name, arch);
    }
  });
}

void preload(const std::vector<BoundPlan>& plans, nb::handle manager, nb::handle given) {
  compile_async(plans, manager, given);
  without_gil([&, stream = to_stream(given)] {
    for (const conv::Plan& plan : plans) plan.preload(stream);
  });
}

nb::object to_record(const conv::Candidate& candidate) {
  return record("Candidate", candidate.name, candidate.algorithm, candidate.estimated_us,
                candidate.workspace, candidate.deterministic, candidate.spreads_nan,
                candidate.math == conv::MathMode::kAllowTf32);
}

DeviceInfo device_of(const conv::PlanOptions& options) {
  return options.device ? *options.device : to_manager(nb::none()).device();
}

nb::dict list_algorithms(nb::handle problem, nb::handle given) {
  const conv::PlanOptions options = to_plan_options(given);
  nb::dict result;
  for (const auto& [name, refusal] :
       conv::list_algorithms(to_problem(problem), device_of(options), options)) {
    result[name.c_str()] = refusal.empty() ? nb::none() : nb::cast(refusal);
  }
  return result;
}

nb::list rank(nb::handle problem, nb::handle given) {
  const conv::PlanOptions options = to_plan_options(given);
  nb::list result;
  for (const auto& candidate : conv::rank(to_problem(problem), device_of(options), options)) {
    result.append(to_record(candidate));
  }
  return result;
}

nb::list find(nb::handle problem, nb::handle options, std::size_t max_candidates, bool remember,
              nb::handle given_manager, nb::handle stream) {
  const conv::FindOptions how{
      .max_candidates = max_candidates, .stream = to_stream(stream), .record = remember};
  const auto found = without_gil(
      [&, &manager = to_manager(given_manager), read = to_problem(problem),
       allowed = to_plan_options(options)] { return conv::find(manager, read, allowed, how); });
  constexpr std::array kStatuses = {"ok", "wrong_result", "failed"};
  nb::list result;
  for (const auto& [candidate, status, message, microseconds] : found) {
    result.append(record("Found", to_record(candidate),
                         kStatuses.at(static_cast<std::size_t>(status)), message, microseconds));
  }
  return result;
}

nb::tuple to_layout(const Tensor& tensor) {
  return nb::make_tuple(to_string(tensor.type), to_tuple(tensor.shape), to_tuple(tensor.strides));
}

nb::tuple layout_of(nb::handle array) {
  return to_layout(to_tensor(read_layout(array, "array"), "array"));
}

nb::list list_operands(nb::handle problem) {
  nb::list result;
  for (const conv::OperandInfo& operand : keywords_of(to_problem(problem))) {
    result.append(nb::make_tuple(operand.name, to_string(operand.role), to_layout(operand.tensor)));
  }
  return result;
}

nb::tuple output_shape(nb::handle x, nb::handle w, nb::handle window) {
  return to_tuple(conv::output_shape(to_dims(x, "x"), to_dims(w, "w"), to_window(window)));
}

nb::tuple transposed_shape(nb::handle y, nb::handle w, nb::handle window, nb::handle padding) {
  return to_tuple(conv::transposed_shape(to_dims(y, "y"), to_dims(w, "w"), to_window(window),
                                         to_dims(padding, "output_padding")));
}

}  // namespace

void bind_conv(nb::module_& module) {
  const auto none = nb::none();
  nb::class_<BoundPlan>(module, "Plan", "A convolution and the kernels chosen for it.")
      .def("__init__", construct, "problem"_a, "options"_a = none, nb::kw_only(),
           "manager"_a = none, "stream"_a = none)
      .def("execute", execute, nb::kw_only(), "stream"_a = none, "scalars"_a = none,
           "second"_a = none, "operands"_a)
      .def("workspace_size", workspace_size, "operands"_a)
      .def("describe", &conv::Plan::describe)
      .def_prop_ro("name", &conv::Plan::name);
  module.def("compile_async", compile_async, "plans"_a, nb::kw_only(), "manager"_a = none,
             "stream"_a = none);
  module.def("preload", preload, "plans"_a, nb::kw_only(), "manager"_a = none, "stream"_a = none);
  module.def("list_algorithms", list_algorithms, "problem"_a, "options"_a = none);
  module.def("rank", rank, "problem"_a, "options"_a = none);
  module.def("find", find, "problem"_a, "options"_a = none, nb::kw_only(),
             "max_candidates"_a = conv::FindOptions{}.max_candidates, "record"_a = true,
             "manager"_a = none, "stream"_a = none);
  module.def("layout_of", layout_of, "array"_a);
  module.def("list_operands", list_operands, "problem"_a);
  module.def("output_shape", output_shape, "x"_a, "w"_a, "window"_a);
  module.def("transposed_shape", transposed_shape, "y"_a, "w"_a, "window"_a,
             "output_padding"_a = 0);
}

}  // namespace kiln::python
