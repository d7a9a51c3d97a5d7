#pragma once

#include <bit>
#include <optional>
#include <string>
#include <vector>

#include "pytorch/tensor.h"

namespace kiln::pytorch {

// Reads a boxed call's arguments in order. The kernel owns them, so it must read every one.
class Arguments {
 public:
  explicit Arguments(const IValue* stack) : next_(stack) {}

  Tensor tensor() { return Tensor(reinterpret_cast<Handle>(*next_++)); }
  std::int64_t integer() { return static_cast<std::int64_t>(*next_++); }
  double real() { return std::bit_cast<double>(*next_++); }
  bool flag() { return (*next_++ & 1) != 0; }
  // Of integers or flags.
  Dims list();
  std::vector<Tensor> tensors();
  std::string text();

  // None for an undefined tensor too.
  Tensor optional_tensor();
  std::optional<Dims> optional_list();
  std::optional<bool> optional_flag();

 private:
  template <class Add>
  void read_items(const Add& add);
  std::optional<IValue> unwrap();

  const IValue* next_;
};

}  // namespace kiln::pytorch
