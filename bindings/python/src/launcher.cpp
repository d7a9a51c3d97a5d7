#include <fmt/format.h>

#include <algorithm>

#include "arrays.h"
#include "kiln/conv/plan.h"

// The two halves of a repeated call of kiln.torch, which Python would be too slow at.
namespace kiln::python {
namespace {

// All that tells one call's tensors from another's, as bytes, and the addresses of those that
// aren't None.
nb::tuple read_tensors(const nb::tuple& tensors) {
  constexpr std::size_t kMostWords = 128;
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg");
  std::array<std::int64_t, kMostWords> words;
  auto* end = words.data();
  nb::list addresses;
  for (const nb::handle tensor : tensors) {
    const bool absent = tensor.is_none();
    dlpack::Tensor view{};
    if (!absent) {
      const dlpack::Exchange* exchange = exchange_for(tensor);
      if (exchange == nullptr) refuse_type("an operand", "a tensor", tensor);
      if (exchange->view(tensor.ptr(), &view) != 0) throw nb::python_error();
      addresses.append(DevicePtr(view.data).address() + view.byte_offset);
    }
    if (words.data() + kMostWords - end < 5 + (2 * view.rank)) refuse("a tensor has too many axes");
    const bool negated = !absent && tensor.attr(is_neg)().ptr() == Py_True;
    end = std::ranges::copy(std::array<std::int64_t, 5>{view.rank, view.device_type, view.device,
                                                        (view.code << 8) + view.bits, negated},
                            end)
              .out;
    end = std::copy_n(view.strides, view.rank, std::copy_n(view.shape, view.rank, end));
  }
  return nb::make_tuple(nb::bytes(words.data(), (end - words.data()) * sizeof *end), addresses);
}

OperandId id_of(std::string_view name) {
  using Named = std::pair<std::string_view, OperandId>;
  constexpr std::array kIds = {Named{"x", conv::kX},         Named{"w", conv::kW},
                               Named{"y", conv::kY},         Named{"bias", conv::kBias},
                               Named{"scale", conv::kScale}, Named{"residual", conv::kZ},
                               Named{"w1", conv::kW1},       Named{"bias1", conv::kBias1}};
  const auto* found = std::ranges::find(kIds, name, &Named::first);
  if (found == kIds.end()) refuse(fmt::format("a launcher takes no operand '{}'", name));
  return found->second;
}

// Plan.execute on addresses in a fixed order.
class Launcher {
 public:
  Launcher(conv::Plan plan, const std::vector<std::string>& names)
      : plan_(std::move(plan)), workspace_bytes_(plan_.workspace_size()) {
    for (const std::string& name : names) ids_.push_back(id_of(name));
  }

  void launch(const nb::list& addresses, unsigned long long workspace,
              nb::handle given_stream) const {
    if (addresses.size() != ids_.size()) {
      refuse(fmt::format("the launcher takes {} addresses, not {}", ids_.size(), addresses.size()));
    }
    Operands operands;
    for (std::size_t i = 0; i < ids_.size(); ++i) {
      operands.set(ids_[i], nb::cast<unsigned long long>(addresses[i]));
    }
    operands.workspace(workspace, workspace_bytes_);
    without_gil([&, stream = to_stream(given_stream)] { plan_.execute(operands, stream); });
  }

 private:
  conv::Plan plan_;
  std::size_t workspace_bytes_;
  std::vector<OperandId> ids_;
};

}  // namespace

void bind_launcher(nb::module_& module) {
  module.def("read_tensors", read_tensors);
  module.def("can_read", [](nb::handle tensor) { return exchange_for(tensor) != nullptr; });
  nb::class_<Launcher>(module, "Launcher")
      .def(nb::init<conv::Plan, const std::vector<std::string>&>())
      .def("launch", &Launcher::launch);
}

}  // namespace kiln::python
