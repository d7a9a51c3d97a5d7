#pragma once

#include <cstddef>
#include <cstdint>

// PyTorch's stable C ABI as of 2.10, found in the libraries that `import torch` has loaded.
namespace kiln::pytorch {

using Handle = void*;
using IValue = std::uint64_t;  // one argument or result of a boxed call
using BoxedKernel = void (*)(IValue* stack, std::uint64_t arguments, std::uint64_t results);

// Converts to a pointer to any function.
class Symbol {
 public:
  // Throws if PyTorch lacks it.
  explicit Symbol(const char* name);
  // Null if PyTorch lacks it.
  static Symbol optional(const char* name);

  template <class Function>
  operator Function*() const {
    return reinterpret_cast<Function*>(address_);
  }

 private:
  Symbol() = default;
  void* address_ = nullptr;
};

struct StableAbi {
  // Each returns zero for success.
  template <class... Arguments>
  using Function = int (*)(Arguments...);
  using Int = std::int64_t;

  Function<const char*, const char*, const char*, std::uint32_t, Handle*> new_library =
      Symbol("aoti_torch_library_init_impl");
  Function<Handle, const char*, BoxedKernel, std::uint64_t> implement =
      Symbol("torch_library_impl");
  Function<Handle> delete_library = Symbol("aoti_torch_delete_library_object");

  Function<Handle, std::size_t*> list_size = Symbol("torch_list_size");
  Function<Handle, std::size_t, IValue*> list_item = Symbol("torch_list_get_item");
  Function<Handle> delete_list = Symbol("torch_delete_list");
  Function<Handle, const char**> string_text = Symbol("torch_string_c_str");
  Function<Handle> delete_string = Symbol("torch_delete_string");
  // Before 2.13 the value of an optional is freed with `delete`.
  Function<IValue*> delete_ivalue = Symbol::optional("torch_delete_stable_ivalue");

  Function<Handle*> new_undefined = Symbol("aoti_torch_new_uninitialized_tensor");
  Function<Handle> delete_tensor = Symbol("aoti_torch_delete_tensor_object");
  Function<Handle, bool*> is_defined = Symbol("aoti_torch_is_defined");
  Function<Handle, Int*> rank = Symbol("aoti_torch_get_dim");
  Function<Handle, Int**> sizes = Symbol("aoti_torch_get_sizes");
  Function<Handle, Int**> strides = Symbol("aoti_torch_get_strides");
  Function<Handle, int*> dtype = Symbol("aoti_torch_get_dtype");
  Function<Handle, int*> device_type = Symbol("aoti_torch_get_device_type");
  Function<Handle, int*> device_index = Symbol("aoti_torch_get_device_index");
  Function<Handle, const void**> data = Symbol("torch_get_const_data_ptr");
  Function<Handle, Handle, int> copy = Symbol("aoti_torch_copy_");
  Function<Handle> zero = Symbol("aoti_torch_zero_");
  bool (*records_gradients)() = Symbol("aoti_torch_grad_mode_is_enabled");

  // Only a build for CUDA has these.
  Function<int, void**> current_stream = Symbol::optional("aoti_torch_get_current_cuda_stream");
  Function<int, Handle*> new_guard = Symbol::optional("aoti_torch_create_cuda_guard");
  Function<Handle> delete_guard = Symbol::optional("aoti_torch_delete_cuda_guard");

  int f16 = constant("aoti_torch_dtype_float16");
  int bf16 = constant("aoti_torch_dtype_bfloat16");
  int f32 = constant("aoti_torch_dtype_float32");
  int f64 = constant("aoti_torch_dtype_float64");
  int e4m3 = constant("aoti_torch_dtype_float8_e4m3fn");
  int e5m2 = constant("aoti_torch_dtype_float8_e5m2");
  int i8 = constant("aoti_torch_dtype_int8");
  int i32 = constant("aoti_torch_dtype_int32");
  int u8 = constant("aoti_torch_dtype_uint8");
  int cpu = constant("aoti_torch_device_type_cpu");
  int cuda = constant("aoti_torch_device_type_cuda");

 private:
  static int constant(const char* name) { return static_cast<Function<>>(Symbol(name))(); }
};

const StableAbi& abi();

// The ABI gives a status and no more, so the message can only name `action`.
void check(int status, const char* action);

}  // namespace kiln::pytorch
