#include "convert.h"

#include <fmt/format.h>

#include "kiln/error.h"

namespace kiln::python {

void refuse(const std::string& message) { throw Error(ErrorCode::kInvalidArgument, message); }

void refuse_type(std::string_view what, std::string_view expected, nb::handle given) {
  throw nb::type_error(
      fmt::format("{} must be {}, but its type is {}", what, expected, nb::inst_name(given).c_str())
          .c_str());
}

std::int64_t to_integer(nb::handle value, std::string_view what) {
  if (PyIndex_Check(value.ptr()) == 0) refuse_type(what, "an integer", value);
  const std::int64_t result = PyLong_AsLongLong(value.ptr());
  if (result == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  return result;
}

Dims to_dims(nb::handle value, std::string_view what) {
  if (PySequence_Check(value.ptr()) == 0) return {to_integer(value, what)};
  if (nb::len(value) > Dims::kMaxRank) {
    refuse(fmt::format("{} has {} axes, but the most is {}", what, nb::len(value), Dims::kMaxRank));
  }
  Dims dims;
  for (const nb::handle item : value) dims.push_back(to_integer(item, what));
  return dims;
}

Dim3 to_dim3(nb::handle value, std::string_view what) {
  const Dims dims = to_dims(value, what);
  if (dims.empty() || dims.size() > 3) {
    refuse(fmt::format("{} takes 1 to 3 sizes, but has {}", what, dims.size()));
  }
  return {dims[0], dims.size() > 1 ? dims[1] : 1, dims.size() > 2 ? dims[2] : 1};
}

DataType to_type(nb::handle name) {
  if (!nb::isinstance<nb::str>(name)) refuse_type("a type", "a name such as 'f16'", name);
  const auto text = nb::cast<std::string_view>(name);
  if (const auto type = parse_data_type(text)) return *type;
  refuse(fmt::format("'{}' is not a type; they are named like f16, bf16, f32, e4m3, i32 and u8",
                     text));
}

Stream to_stream(nb::handle stream) {
  if (stream.is_none()) return nullptr;
  auto handle = nb::borrow(stream);
  if (!PyLong_Check(stream.ptr())) {
    if (nb::hasattr(stream, "cuda_stream")) {
      handle = stream.attr("cuda_stream");
    } else if (nb::hasattr(stream, "__cuda_stream__")) {
      const nb::object protocol = stream.attr("__cuda_stream__");
      handle = (PyCallable_Check(protocol.ptr()) != 0 ? protocol() : protocol)[1];
    } else if (nb::hasattr(stream, "ptr") && nb::hasattr(stream, "synchronize")) {
      handle = stream.attr("ptr");
    } else {
      refuse_type("stream", "a CUDA stream or its handle", stream);
    }
  }
  const std::int64_t number = to_integer(handle, "a stream's handle");
  if (number < 0) refuse(fmt::format("{} is not a stream's handle", number));
  // The array protocols call the legacy default stream 1.
  return reinterpret_cast<Stream>(number == 1 ? 0 : number);
}

StaticValues to_static_values(nb::handle values) {
  StaticValues result;
  if (values.is_none()) return result;
  const nb::object spelt = nb::module_::import_("kiln._manifest").attr("spell_values")(values);
  for (const auto& [name, text] : nb::cast<std::map<std::string, std::string>>(spelt)) {
    result.emplace(name, text);
  }
  return result;
}

DeviceInfo to_device(nb::handle device) {
  if (nb::isinstance<nb::str>(device)) return DeviceInfo::named(nb::cast<std::string_view>(device));
  int ordinal = 0;
  if (!nb::try_cast(device, ordinal)) refuse_type("device", "an ordinal or a card's name", device);
  return DeviceInfo::query(ordinal);
}

KernelManager& to_manager(nb::handle manager) {
  if (manager.is_none()) {
    return nb::cast<KernelManager&>(nb::module_::import_("kiln").attr("default_manager")());
  }
  if (!nb::isinstance<KernelManager>(manager)) refuse_type("manager", "a kiln.Manager", manager);
  return nb::cast<KernelManager&>(manager);
}

nb::tuple to_tuple(const Dims& dims) {
  nb::list items;
  for (const std::int64_t value : dims) items.append(value);
  return nb::tuple(items);
}

}  // namespace kiln::python
