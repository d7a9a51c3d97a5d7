#include "pytorch/arguments.h"

#include <memory>

namespace kiln::pytorch {
namespace {

using Owner = std::unique_ptr<void, StableAbi::Function<Handle>>;

}  // namespace

template <class Add>
void Arguments::read_items(const Add& add) {
  const StableAbi& torch = abi();
  const Owner list(reinterpret_cast<Handle>(*next_++), torch.delete_list);
  std::size_t size = 0;
  check(torch.list_size(list.get(), &size), "read a list");
  for (std::size_t i = 0; i < size; ++i) {
    IValue item = 0;
    check(torch.list_item(list.get(), i, &item), "read a list");
    add(Arguments(&item));
  }
}

Dims Arguments::list() {
  Dims values;
  read_items([&](Arguments item) { values.push_back(item.integer()); });
  return values;
}

std::vector<Tensor> Arguments::tensors() {
  std::vector<Tensor> values;
  read_items([&](Arguments item) { values.push_back(item.tensor()); });
  return values;
}

std::string Arguments::text() {
  const Owner string(reinterpret_cast<Handle>(*next_++), abi().delete_string);
  const char* characters = nullptr;
  check(abi().string_text(string.get(), &characters), "read a string");
  return characters;
}

std::optional<IValue> Arguments::unwrap() {
  auto* box = reinterpret_cast<IValue*>(*next_++);
  if (box == nullptr) return std::nullopt;
  const IValue value = *box;
  if (abi().delete_ivalue != nullptr) {
    abi().delete_ivalue(box);
  } else {
    delete box;
  }
  return value;
}

Tensor Arguments::optional_tensor() {
  const std::optional<IValue> value = unwrap();
  if (!value) return {};
  Tensor given = Arguments(&*value).tensor();
  bool defined = false;
  check(abi().is_defined(given.handle(), &defined), "look at a tensor");
  return defined ? std::move(given) : Tensor();
}

std::optional<Dims> Arguments::optional_list() {
  const std::optional<IValue> value = unwrap();
  return value ? std::optional(Arguments(&*value).list()) : std::nullopt;
}

std::optional<bool> Arguments::optional_flag() {
  const std::optional<IValue> value = unwrap();
  return value ? std::optional(Arguments(&*value).flag()) : std::nullopt;
}

}  // namespace kiln::pytorch
