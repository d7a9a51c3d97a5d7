#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// PTX as written, before any instruction is given a meaning.
namespace kiln::emulator {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;

enum class Space { kGeneric, kShared, kLocal, kParam, kConst, kGlobal };

struct Term {
  enum class Kind { kName, kNumber, kReal, kList, kAddress };
  Kind kind = Kind::kNumber;
  std::string_view name;
  u64 value = 0;            // a number's bits, a real's as a double, or what is added to a name
  std::vector<Term> items;  // of {a, b}, a|b, (a, b) or [a, b]
};

struct Statement {
  std::string_view opcode;  // with its modifiers
  std::vector<Term> operands;
  std::string_view guard;
  bool guard_inverted = false;
  std::string_view text;
  int line = 0;
  int scope = 0;
  int origin = -1;
};

// A line of CUDA source, and the one that it was inlined at.
struct Origin {
  int file = 0;
  int line = 0;
  int caller = -1;
};

struct Variable {
  std::string_view name;
  Space space = Space::kGlobal;
  u64 alignment = 1;
  u64 size = 0;  // zero for dynamic shared memory
  std::string initial;
};

struct Scope {
  int parent = -1;
  std::map<std::string_view, int> registers;  // their bits; %r<9> is under "%r"
  std::map<std::string_view, std::size_t> labels;
};

struct Entry {
  std::string_view name;
  std::vector<Variable> params;
  std::vector<Variable> variables;
  std::map<std::string_view, std::vector<u64>> directives;  // .maxntid and the like
  std::vector<Scope> scopes;
  std::vector<Statement> statements;
};

// Holds views of its own text, so it stays where it was made.
struct Syntax {
  explicit Syntax(std::string_view ptx);
  Syntax(const Syntax&) = delete;
  Syntax& operator=(const Syntax&) = delete;

  // Such as "line 90 `st.shared.f32 [%r1], %f2` (tile.cuh:12 < kernel.cuh:40)".
  [[nodiscard]] std::string describe(const Statement& statement) const;

  std::string text;
  std::vector<Variable> variables;
  std::vector<Entry> entries;
  std::map<int, std::string_view> files;
  std::vector<Origin> origins;
};

}  // namespace kiln::emulator
