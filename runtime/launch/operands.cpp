#include "kiln/operands.h"

#include "base/fail.h"

namespace kiln {

Operands& Operands::set(OperandId id, DevicePtr pointer) {
  if (const auto earlier = find(id)) {
    fail(ErrorCode::kInvalidArgument, "operand {} is set twice: to {:#x}, then to {:#x}", id,
         earlier->address(), pointer.address());
  }
  if (size_ < first_.size()) {
    first_[size_] = {id, pointer};
  } else {
    rest_.push_back({id, pointer});
  }
  ++size_;
  return *this;
}

Operands& Operands::set(std::span<const OperandId> ids, Pointers pointers) {
  if (ids.size() != pointers.size()) {
    fail(ErrorCode::kInvalidArgument, "{} operand ids came with {} pointers", ids.size(),
         pointers.size());
  }
  Operands next = *this;
  for (std::size_t i = 0; i < ids.size(); ++i) next.set(ids[i], pointers[i]);
  return *this = std::move(next);
}

Operands& Operands::workspace(DevicePtr pointer, std::size_t bytes) {
  if (!pointer && bytes != 0) {
    fail(ErrorCode::kInvalidArgument, "a workspace of {} bytes has a null pointer", bytes);
  }
  workspace_ = pointer;
  workspace_size_ = bytes;
  return *this;
}

std::optional<DevicePtr> Operands::find(OperandId id) const {
  for (std::size_t i = 0; i < std::min(size_, first_.size()); ++i) {
    if (first_[i].id == id) return first_[i].pointer;
  }
  for (const Entry& entry : rest_) {
    if (entry.id == id) return entry.pointer;
  }
  return std::nullopt;
}

DevicePtr Operands::at(OperandId id) const {
  if (const auto pointer = find(id)) return *pointer;
  fail(ErrorCode::kNotFound, "operand {} is missing from {}", id, describe());
}

std::string Operands::describe() const {
  std::string text = "operands {";
  const auto add = [&text](const Entry& entry) {
    if (text.back() != '{') text += ", ";
    text += fmt::format("{}: {:#x}", entry.id, entry.pointer.address());
  };
  for (const Entry& entry : std::span(first_).first(std::min(size_, first_.size()))) add(entry);
  for (const Entry& entry : rest_) add(entry);
  if (!workspace_) return text + "} with no workspace";
  return text + fmt::format("}} with a workspace of {} bytes at {:#x}", workspace_size_,
                            workspace_.address());
}

}  // namespace kiln
