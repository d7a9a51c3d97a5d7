#pragma once

#include <optional>
#include <vector>

#include "convert.h"
#include "dlpack.h"

namespace kiln::python {

// Null unless its library has DLPack's table for reading arrays without a call into Python.
const dlpack::Exchange* exchange_for(nb::handle array);

// Asks an array's library which stream is current.
class StreamSource {
 public:
  StreamSource() = default;
  StreamSource(const dlpack::Exchange* exchange, int device)
      : exchange_(exchange), device_(device) {}
  // An object with __cuda_array_interface__, and the stream that it has just named.
  StreamSource(nb::handle array, Stream stream) : array_(nb::borrow(array)), stream_(stream) {}
  // CuPy's get_current_stream, which is never freed.
  explicit StreamSource(nb::handle cupy) : cupy_(cupy) {}

  explicit operator bool() const {
    return exchange_ != nullptr || cupy_.is_valid() || array_.is_valid();
  }
  // For use in the call that read the array.
  [[nodiscard]] Stream when_read() const { return array_.is_valid() ? stream_ : now(); }
  [[nodiscard]] Stream now() const;

 private:
  const dlpack::Exchange* exchange_ = nullptr;
  int device_ = 0;
  nb::handle cupy_;
  nb::object array_;
  Stream stream_ = nullptr;
};

// Another library's array on the GPU.
struct Array {
  DevicePtr address;
  std::optional<DataType> type;  // empty for one that Kiln has no name for, such as complex
  std::int64_t item_bytes = 0;
  std::vector<std::int64_t> shape;
  std::vector<std::int64_t> strides;  // in elements
  std::optional<int> device;
  bool read_only = false;
  StreamSource stream;
  nb::object owner;  // keeps the memory alive

  [[nodiscard]] std::int64_t count() const;
  // Whether its elements fill one run of memory, in any order of the axes.
  [[nodiscard]] bool is_dense() const;
  [[nodiscard]] std::string_view type_name() const;
};

// Reads the arrays of one call, which must be on one device, and settles the call's stream: the
// one given, or else the current one of the first array that can tell.
class ArrayReader {
 public:
  explicit ArrayReader(nb::handle stream);

  // Empty if `object` is not an array. One in host memory is an error.
  std::optional<Array> try_read(nb::handle object, std::string_view name);
  Array read(nb::handle object, std::string_view name);
  // For an array that was read earlier.
  void add(const Array& array, std::string_view name);

  [[nodiscard]] Stream stream() const { return given_ ? *given_ : source_.when_read(); }
  [[nodiscard]] Stream current_stream() const { return given_ ? *given_ : source_.now(); }

 private:
  std::optional<Stream> given_;
  StreamSource source_;
  std::optional<int> device_;
  std::vector<nb::object> owners_;
};

// A tensor map, and the array that it describes.
struct ArrayMap {
  TensorMap map;
  TensorMapRecipe recipe;
  Array array;
};

}  // namespace kiln::python
