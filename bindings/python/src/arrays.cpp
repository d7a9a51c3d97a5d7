#include "arrays.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <functional>
#include <numeric>
#include <unordered_map>

namespace kiln::python {
namespace {

// How the arrays of one Python type are read, fastest first.
struct Protocol {
  enum class Kind { kNone, kExchange, kCuPy, kOldTorch, kInterface, kCapsule };
  Kind kind = Kind::kNone;
  const dlpack::Exchange* exchange = nullptr;
  nb::handle current_stream{};  // CuPy's
  bool has_lazy_views = false;  // as PyTorch's tensors do
};

const dlpack::Exchange* exchange_of(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* table = static_cast<const dlpack::Exchange*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (table != nullptr && table->major != dlpack::kMajorVersion) table = table->older;
  return table != nullptr && table->view != nullptr ? table : nullptr;
}

// From NumPy 2.6 on these have DLPack's methods, but a kernel takes them by value.
bool is_numpy_scalar(nb::handle object) {
  const nb::handle numpy = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy");
  return numpy && nb::hasattr(numpy, "generic") && nb::isinstance(object, numpy.attr("generic"));
}

Protocol protocol_of(nb::handle object) {
  using enum Protocol::Kind;
  // Guarded by the GIL. A type that is listed is kept alive, so that its address isn't reused.
  static auto* const known = new std::unordered_map<PyObject*, Protocol>;
  const nb::handle type = object.type();
  if (const auto found = known->find(type.ptr()); found != known->end()) return found->second;

  Protocol protocol{.exchange = exchange_of(type), .has_lazy_views = nb::hasattr(type, "is_neg")};
  if (protocol.exchange != nullptr) {
    protocol.kind = kExchange;
  } else if (std::string_view(nb::type_name(type).c_str()) == "cupy.ndarray") {
    protocol.kind = kCuPy;
    protocol.current_stream =
        nb::getattr(nb::module_::import_("cupy").attr("cuda"), "get_current_stream").release();
  } else if (nb::hasattr(type, "data_ptr") && nb::hasattr(type, "is_cuda")) {
    protocol.kind = kOldTorch;
  } else if (nb::hasattr(type, "__cuda_array_interface__")) {
    protocol.kind = kInterface;
  } else if (nb::hasattr(object, "__cuda_array_interface__")) {
    return {kInterface};  // of this instance only
  } else {
    return {nb::hasattr(object, "__dlpack__") && !is_numpy_scalar(object) ? kCapsule : kNone};
  }
  known->emplace(type.inc_ref().ptr(), protocol);
  return protocol;
}

[[noreturn]] void refuse_host(std::string_view name) {
  refuse(fmt::format("'{}' must be an array on a CUDA device, but its memory is elsewhere", name));
}

// `kind` is NumPy's letter, or one for a type that it lacks: 'B' for bf16, '4' for e4m3 and '5' for
// e5m2.
std::optional<DataType> type_of(char kind, std::int64_t bytes) {
  using enum DataType;
  constexpr std::string_view kKinds = "biuiuiuiufBff45";
  for (std::size_t i = 0; i < kKinds.size(); ++i) {
    const auto type = static_cast<DataType>(i);
    if (kKinds[i] == kind && std::cmp_equal(size_of(type), bytes)) return type;
  }
  static_assert(kKinds.size() == static_cast<std::size_t>(kE5M2) + 1);
  return std::nullopt;
}

void pack_strides(Array& array) {
  array.strides.resize(array.shape.size());
  std::exclusive_scan(array.shape.rbegin(), array.shape.rend(), array.strides.rbegin(),
                      std::int64_t{1}, std::multiplies());
}

bool is_reachable(std::int64_t type) {
  return type == dlpack::kCuda || type == nb::device::cuda_managed::value ||
         type == nb::device::cuda_host::value;
}

Array from_dlpack(const dlpack::Tensor& tensor, std::string_view name) {
  if (!is_reachable(tensor.device.device_type)) refuse_host(name);
  constexpr std::string_view kKindOfCode = "iuf?B?b???4?5";
  Array array{.address = DevicePtr(tensor.data) + static_cast<std::int64_t>(tensor.byte_offset),
              .item_bytes = ((tensor.dtype.bits * tensor.dtype.lanes) + 7) / 8,
              .shape = {tensor.shape, tensor.shape + tensor.ndim}};
  if (tensor.dtype.lanes == 1 && tensor.dtype.bits % 8 == 0 &&
      tensor.dtype.code < kKindOfCode.size()) {
    array.type = type_of(kKindOfCode[tensor.dtype.code], array.item_bytes);
  }
  if (tensor.device.device_type == dlpack::kCuda) array.device = tensor.device.device_id;
  if (tensor.strides == nullptr) {
    pack_strides(array);
  } else {
    array.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  }
  return array;
}

Array from_exchange(nb::handle object, const dlpack::Exchange* exchange, std::string_view name) {
  dlpack::Tensor tensor{};
  if (exchange->view(object.ptr(), &tensor) != 0) throw nb::python_error();
  Array array = from_dlpack(tensor, name);
  if (array.device)
    array.stream = {StreamSource::Kind::kExchange, exchange, tensor.device.device_id};
  array.owner = nb::borrow(object);
  return array;
}

bool exports_device_memory(nb::handle object) {
  if (!nb::hasattr(object, "__dlpack__") || nb::hasattr(object, "__array_interface__"))
    return false;
  if (!nb::hasattr(object, "__dlpack_device__")) return true;
  const nb::object place = object.attr("__dlpack_device__")();
  return is_reachable(to_integer(nb::object(place[0]), "a device"));
}

// The capsule is left unconsumed, so its destructor releases the tensor. One from before DLPack 1
// can't say that it is read-only, so `read_only` does.
Array from_capsule(nb::handle object, Stream consumer, bool read_only, std::string_view name) {
  nb::object capsule = export_capsule(object, consumer);
  Array array;
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned") != 0) {
    const auto* versioned =
        static_cast<dlpack::Versioned*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor_versioned"));
    if (versioned->major != dlpack::kMajorVersion) {
      refuse(fmt::format("'{}' uses DLPack {}, but Kiln reads version 1", name, versioned->major));
    }
    array = from_dlpack(versioned->tensor, name);
    // What a kernel wrote to a copy would be lost.
    array.read_only = (versioned->flags & (dlpack::kReadOnly | dlpack::kCopied)) != 0;
  } else {
    const void* tensor = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (tensor == nullptr) throw nb::python_error();
    array = from_dlpack(*static_cast<const dlpack::Tensor*>(tensor), name);
    array.read_only = read_only;
  }
  array.stream = {.kind = StreamSource::Kind::kCapsule, .object = nb::borrow(object)};
  array.owner = std::move(capsule);
  return array;
}

struct InterfaceKeys {
  nb::handle attribute = intern("__cuda_array_interface__");
  nb::handle data = intern("data"), typestr = intern("typestr"), shape = intern("shape");
  nb::handle strides = intern("strides"), stream = intern("stream"), mask = intern("mask");
  nb::handle ptr = intern("ptr"), device_id = intern("device_id"), dtype = intern("dtype");
  nb::handle kind = intern("kind"), itemsize = intern("itemsize");
  nb::handle is_neg = intern("is_neg"), is_conj = intern("is_conj");
};

const InterfaceKeys& keys() {
  static const InterfaceKeys instance;
  return instance;
}

nb::handle optional_item(nb::handle interface, nb::handle key) {
  PyObject* item = PyDict_GetItem(interface.ptr(), key.ptr());
  return item != nullptr ? item : Py_None;
}

// `strides` are in bytes, or None if the array is packed.
void set_layout(Array& array, nb::handle shape, nb::handle strides, std::string_view name) {
  for (const nb::handle size : shape) array.shape.push_back(to_integer(size, name));
  pack_strides(array);
  for (std::size_t axis = 0; !strides.is_none() && axis < array.shape.size(); ++axis) {
    const std::int64_t bytes = to_integer(nb::object(strides[axis]), name);
    if (array.item_bytes <= 0 || bytes % array.item_bytes != 0) {
      refuse(fmt::format("'{}' has a stride of {} bytes, but elements of {}", name, bytes,
                         array.item_bytes));
    }
    array.strides[axis] = bytes / array.item_bytes;
  }
}

// CuPy takes a microsecond to build its array interface, far longer than reading its attributes.
Array from_cupy(nb::handle object, nb::handle current_stream, std::string_view name) {
  const nb::object data = nb::getattr(object, keys().data);
  const nb::object dtype = nb::getattr(object, keys().dtype);
  Array array{.address = nb::cast<unsigned long long>(nb::getattr(data, keys().ptr)),
              .item_bytes = nb::cast<std::int64_t>(nb::getattr(dtype, keys().itemsize)),
              .device = nb::cast<int>(nb::getattr(data, keys().device_id)),
              .stream = {.kind = StreamSource::Kind::kCuPy, .object = nb::borrow(current_stream)},
              .owner = nb::borrow(object)};
  array.type = type_of(nb::str(nb::getattr(dtype, keys().kind)).c_str()[0], array.item_bytes);
  set_layout(array, nb::getattr(object, keys().shape), nb::getattr(object, keys().strides), name);
  return array;
}

nb::dict interface_of(nb::handle object) {
  return nb::cast<nb::dict>(nb::getattr(object, keys().attribute));
}

Array from_interface(nb::handle object, const nb::dict& interface, std::string_view name) {
  if (!optional_item(interface, keys().mask).is_none()) {
    refuse(fmt::format("'{}' has a mask, which a kernel would ignore", name));
  }
  const nb::object data = interface[keys().data];
  Array array{.address = nb::cast<unsigned long long>(data[0]),
              .read_only = nb::cast<bool>(nb::bool_(data[1])),
              .owner = nb::borrow(object)};
  const nb::str typestr(interface[keys().typestr]);
  const std::string_view code = typestr.c_str();
  if (code.size() > 2) std::from_chars(&code[2], code.data() + code.size(), array.item_bytes);
  if (array.item_bytes <= 0 || code[0] == '>') {
    refuse(fmt::format("'{}' has elements of type '{}', which a kernel can't read", name, code));
  }
  array.type = type_of(code[1], array.item_bytes);
  set_layout(array, nb::object(interface[keys().shape]), optional_item(interface, keys().strides),
             name);
  if (const nb::handle stream = optional_item(interface, keys().stream); !stream.is_none()) {
    array.stream = {.kind = StreamSource::Kind::kInterface,
                    .object = nb::borrow(object),
                    .when_read = to_stream(stream)};
  }
  return array;
}

// An interface that names no stream says nothing of work in flight. JAX's is such, and it refuses
// bf16, so DLPack goes first unless a stream is named.
Array from_either(nb::handle object, CallStreams& streams, std::string_view name) {
  // With a default, nb::getattr would have Python 3.13 print the refusal under the stable ABI.
  const nb::object given = nb::steal(PyObject_GetAttr(object.ptr(), keys().attribute.ptr()));
  if (!given.is_valid() || given.is_none()) {
    PyErr_Clear();
    if (exports_device_memory(object)) return from_capsule(object, streams.settle(), true, name);
    return from_interface(object, interface_of(object), name);  // raises the library's own error
  }
  Array plain = from_interface(object, nb::cast<nb::dict>(given), name);
  if (plain.stream.kind != StreamSource::Kind::kNone || !exports_device_memory(object))
    return plain;
  Array ordered = from_capsule(object, streams.settle(), false, name);
  ordered.read_only |= plain.read_only;
  return ordered;
}

// Before 2.10, PyTorch's array interface names no stream, and refuses bf16 and tensors with
// gradients. The package wraps such a tensor in one that does better.
Array from_old_torch(nb::handle tensor, std::string_view name) {
  if (!nb::cast<bool>(tensor.attr("is_cuda"))) refuse_host(name);
  const nb::object wrapper = nb::module_::import_("kiln._old_torch").attr("Interface")(tensor);
  Array array = from_interface(wrapper, interface_of(wrapper), name);
  array.stream.kind = StreamSource::Kind::kOldTorch;
  array.device =
      nb::cast<std::optional<int>>(nb::getattr(tensor.attr("device"), "index", nb::none()));
  return array;
}

std::optional<Array> read_by(const Protocol& protocol, nb::handle object, CallStreams& streams,
                             std::string_view name) {
  switch (protocol.kind) {
    using enum Protocol::Kind;
    case kNone: break;
    case kExchange: return from_exchange(object, protocol.exchange, name);
    case kCuPy: return from_cupy(object, protocol.current_stream, name);
    case kOldTorch: return from_old_torch(object, name);
    case kInterface: return from_either(object, streams, name);
    case kCapsule:
      if (!exports_device_memory(object)) refuse_host(name);
      return from_capsule(object, streams.settle(), false, name);
  }
  return std::nullopt;
}

[[noreturn]] void refuse_other(nb::handle object, std::string_view name) {
  refuse_type(fmt::format("'{}'", name), "an array on a CUDA device", object);
}

// No protocol tells of a sign or conjugation that PyTorch has yet to apply, or that a tensor has no
// storage. The address of such a tensor is its offset from null.
void check_memory(const Array& array, nb::handle object, bool has_lazy_views,
                  std::string_view name) {
  constexpr std::uint64_t kLargestOffset = std::uint64_t{1} << 40;
  std::uint64_t start = array.address.address();
  if (has_lazy_views) {
    const auto is = [&](nb::handle flag) { return object.attr(flag)().ptr() == Py_True; };
    if (is(keys().is_neg)) {
      refuse(fmt::format(
          "'{}' is a negated view, whose memory has the other sign: call resolve_neg()", name));
    }
    if (!array.type && is(keys().is_conj)) {
      refuse(
          fmt::format("'{}' is a conjugated view, whose memory isn't: call resolve_conj()", name));
    }
    if (start < kLargestOffset && nb::hasattr(object, "storage_offset")) {
      start -= to_integer(object.attr("storage_offset")(), name) * array.item_bytes;
    }
  }
  if (start == 0 && array.count() != 0) {
    refuse(fmt::format("'{}', a {}, has no memory of its own: pass the array that holds its values",
                       name, nb::inst_name(object).c_str()));
  }
}

}  // namespace

std::int64_t Array::count() const {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
}

bool Array::is_dense() const {
  const std::int64_t total = count();
  for (std::int64_t run = 1; run < total;) {
    std::size_t axis = 0;
    while (axis < shape.size() && (shape[axis] == 1 || strides[axis] != run)) ++axis;
    if (axis == shape.size()) return false;
    run *= shape[axis];
  }
  return true;
}

std::string_view Array::type_name() const { return type ? to_string(*type) : "another type"; }

Array read_layout(nb::handle object, std::string_view name) {
  CallStreams unused(std::nullopt);
  if (auto array = read_by(protocol_of(object), object, unused, name)) return std::move(*array);
  refuse_other(object, name);
}

std::optional<Array> ArrayReader::try_read(nb::handle object, std::string_view name) {
  const Protocol protocol = protocol_of(object);
  std::optional<Array> array = read_by(protocol, object, streams_, name);
  if (!array) return array;
  check_memory(*array, object, protocol.has_lazy_views, name);
  if (keep(*array, name)) streams_.add_new(array->stream);
  return array;
}

Array ArrayReader::read(nb::handle object, std::string_view name) {
  if (auto array = try_read(object, name)) return std::move(*array);
  refuse_other(object, name);
}

void ArrayReader::add(const Array& array, std::string_view name) {
  if (keep(array, name)) streams_.add_again(array.stream);
}

CallStreams ArrayReader::streams_now(nb::handle given) const {
  CallStreams streams = streams_.next(to_given_stream(given));
  for (const StreamSource& source : sources_) streams.add_again(source);
  return streams;
}

bool ArrayReader::keep(const Array& array, std::string_view name) {
  if (array.device) streams_.add_device(*array.device, name);
  owners_.push_back(array.owner);
  if (std::ranges::count(sources_, array.stream) != 0) return false;
  sources_.push_back(array.stream);
  return true;
}

}  // namespace kiln::python
