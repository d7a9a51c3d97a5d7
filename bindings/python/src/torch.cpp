#include "convert.h"
#include "pytorch/kernels.h"
#include "pytorch/route.h"
#include "pytorch/router.h"
#include "pytorch/scope.h"

// The controls of kiln.torch. No convolution passes through here.
namespace kiln::python {
namespace {

using pytorch::Collection;
using pytorch::Router;

struct Route {};

void attach(std::string version, bool emulated) {
  const auto manager = [] {
    const nb::gil_scoped_acquire acquired;
    return to_manager(nb::none()).share();
  };
  pytorch::attach({std::move(version), manager, emulated});
}

template <void (*kSet)(pytorch::Demand)>
void set_demand(int demand) {
  kSet(static_cast<pytorch::Demand>(demand));
}

nb::list report() {
  nb::list rows;
  for (const pytorch::ReportRow& row : without_gil([] { return Router::get().report(); })) {
    // A failure's message may quote a path that isn't UTF-8.
    rows.append(nb::make_tuple(row.layer, row.pass, row.input, row.on_kiln, row.kiln_calls,
                               row.pytorch_calls, row.kernel,
                               nb::bytes(row.why.data(), row.why.size())));
  }
  return rows;
}

// Each is a type's name, a shape and strides.
std::vector<conv::Tensor> to_layouts(nb::handle layouts) {
  std::vector<conv::Tensor> all;
  for (const nb::handle each : layouts)
    all.push_back({to_type(each[0]), to_dims(each[1], "shape"), to_dims(each[2], "strides")});
  return all;
}

pytorch::PlannedCall to_planned_call(nb::handle call) {
  return {to_layouts(call[0]),
          to_layouts(call[1]),
          nb::cast<std::string>(call[2]),
          {pytorch::served_type(), nb::cast<int>(call[3])}};
}

void prepare_call(nb::handle call, bool sizes_vary) {
  const pytorch::PlannedCall planned = to_planned_call(call);
  without_gil([&] { pytorch::prepare(planned, sizes_vary); });
}

std::string doubt_about_call(nb::handle call) {
  const pytorch::PlannedCall planned = to_planned_call(call);
  return without_gil([&] { return pytorch::doubt_about(planned); });
}

double estimate_call(nb::handle call) {
  const pytorch::PlannedCall planned = to_planned_call(call);
  return without_gil([&] { return pytorch::estimate_us(planned); });
}

void raise_operator_error() {
  if (const std::exception_ptr error = pytorch::take_operator_error())
    std::rethrow_exception(error);
}

}  // namespace

void bind_torch(nb::module_& module) {
  nb::class_<Collection>(module, "Collection")
      .def(nb::init<>())
      .def("__len__", &Collection::size)
      .def("check", [](const Collection& self) { Router::get().check(self); }, WithoutGil());
  nb::class_<Route>(module, "Route")
      .def_static("attach", attach, "version"_a, "emulated"_a = false)
      .def_static("replace_aten_kernels", pytorch::replace_aten_kernels)
      .def_static("restore_aten_kernels", pytorch::restore_aten_kernels)
      .def_static("demand_everywhere", set_demand<pytorch::demand_everywhere>)
      .def_static("demand_on_this_thread", set_demand<pytorch::demand_on_this_thread>)
      .def_static("collect_on_this_thread", Router::collect_on_this_thread, "into"_a.none())
      .def_static(
          "settle", [] { return Router::get().settle(); }, WithoutGil())
      .def_static("served_device", [] { return pytorch::host().emulated ? "cpu" : "cuda"; })
      .def_static("prepare", prepare_call, "call"_a, "sizes_vary"_a)
      .def_static("doubt_about", doubt_about_call, "call"_a)
      .def_static("estimate_us", estimate_call, "call"_a)
      .def_static("report", report)
      .def_static(
          "export_pack", [](const std::filesystem::path& to) { Router::get().export_pack(to); },
          WithoutGil())
      .def_static("raise_operator_error", raise_operator_error)
      .def_static("shut_down", Router::shut_down, WithoutGil());
}

}  // namespace kiln::python
