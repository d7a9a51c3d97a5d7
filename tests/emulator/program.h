#pragma once

#include <array>
#include <memory>
#include <optional>

#include "emulator/syntax.h"

// A kernel decoded once, so that running an instruction is one call for all the lanes of a warp.
namespace kiln::emulator {

struct Warp;

inline constexpr int kLanes = 32;
using Mask = u32;
inline constexpr Mask kAllLanes = ~0U;

// 32 bits of one register in every lane. A 64-bit register takes two in a row, the low half first,
// and a narrower one ignores the bits above it. Constants and special registers have slots too.
struct alignas(64) Lanes : std::array<u32, kLanes> {};
using Slot = u32;

struct Action {
  virtual ~Action() = default;
  // False if the lanes must wait, and try again later.
  virtual bool run(Warp& warp, Mask mask) const = 0;
};

struct Instruction {
  enum class Kind : u8 { kPlain, kMove, kProduct, kBranch, kExit };

  std::unique_ptr<const Action> action;
  Kind kind = Kind::kPlain;
  bool guard_inverted = false;
  std::optional<Slot> guard;
  std::optional<Slot> members;  // the lanes that must get here before any goes on
  u32 target = 0;
  u32 rank = 0;  // of a warp's parted lanes, those at the lowest run first
  const Statement* statement = nullptr;
  std::vector<Slot> reads;
  std::vector<Slot> writes;
};

using Special = u32 (*)(const Warp& warp, int lane);
// Null unless `name` is one such as %tid.x.
Special special_register(std::string_view name);

// The GPU keeps the first kilobyte of a block's shared memory for itself.
inline constexpr u32 kSharedStart = 1024;

// What the kernels of one PTX file have in common.
struct Module {
  explicit Module(std::string_view ptx) : syntax(ptx) {}

  Syntax syntax;
  std::string constants;
  std::vector<Lanes> globals;
  std::map<std::string_view, std::pair<Space, u64>> addresses;
};

struct Program {
  Program(std::shared_ptr<Module> owner, const Entry& source);

  [[nodiscard]] std::string describe(u32 pc) const {
    return module->syntax.describe(*code[pc].statement);
  }
  // The product of a directive's numbers; zero if it isn't given.
  [[nodiscard]] u64 directive(std::string_view name) const;

  std::shared_ptr<Module> module;
  const Entry& entry;
  std::string symbol;
  std::vector<Instruction> code;

  Slot slots = 0;
  std::map<u64, Slot> constants;
  std::map<Special, Slot> specials;

  std::map<std::string_view, std::pair<Space, u64>> addresses;
  u64 param_bytes = 0;
  u64 local_bytes = 0;
  u64 dynamic_shared_start = kSharedStart;
};

}  // namespace kiln::emulator
