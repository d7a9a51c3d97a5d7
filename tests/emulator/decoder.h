#pragma once

#include <initializer_list>
#include <type_traits>

#include "emulator/machine.h"

// Turns statements into instructions. Each file of ops/ holds the decoding of one family: a
// function takes the modifiers that it knows, and emits a closure over the operands' slots. A
// modifier that nothing takes makes the statement unsupported, so none is ignored by accident.
namespace kiln::emulator {

struct Type {
  // The first four are spelt as in PTX.
  enum Kind : char {
    kBits = 'b',
    kUnsigned = 'u',
    kSigned = 's',
    kFloat = 'f',
    kBFloat,
    kTf32,
    kE4M3,
    kE5M2
  };

  Kind kind = kBits;
  int bits = 32;  // of one element; 1 for a predicate
  bool pair = false;

  [[nodiscard]] bool is_float() const { return kind >= kFloat && kind <= kE5M2; }
  [[nodiscard]] int bytes() const { return (pair ? 2 : 1) * bits / 8; }
  bool operator==(const Type&) const = default;
};

inline constexpr Type kF32{Type::kFloat, 32};
inline constexpr Type kF16{Type::kFloat, 16};

// A destination, which may be wider than the instruction's type.
struct Register {
  Slot slot = 0;
  bool wide = false;
};

class Decoder {
 public:
  using Words = std::initializer_list<std::string_view>;

  explicit Decoder(Program& program) : program_(program) {}
  void decode(const Statement& statement);

  [[nodiscard]] std::string_view opcode() const { return opcode_; }
  bool take(std::string_view modifier);
  // The place in `choices` of the one that is there, or -1.
  int take_one(Words choices);
  // What follows `prefix` in the first modifier that has it; empty if none has.
  std::string_view take_prefixed(std::string_view prefix);
  void ignore(Words modifiers);
  // Memory orders, scopes and cache hints, none of which matters to one CPU thread.
  void ignore_hints();
  Space take_space();
  [[nodiscard]] Type type(std::size_t index = 0) const;

  [[nodiscard]] std::size_t operands() const { return statement_->operands.size(); }
  [[nodiscard]] const Term& operand(std::size_t index) const;
  Slot source(const Term& term);
  Slot source(std::size_t index) { return source(operand(index)); }
  Register dest(const Term& term);
  Register dest(std::size_t index) { return dest(operand(index)); }
  // Of a list, or of an operand that stands alone.
  std::vector<Slot> sources(const Term& term);
  std::vector<Register> dests(const Term& term);
  std::vector<Slot> dest_slots(const Term& term);
  [[nodiscard]] bool is_predicate(const Term& term) const;
  Address address(std::size_t index, Space space);
  [[nodiscard]] u64 immediate(std::size_t index) const;
  [[nodiscard]] u32 label(std::size_t index) const;
  Slot constant(u64 value);

  // Makes the next instruction wait for those lanes, or for the whole warp.
  void converge(Slot members) { next_.members = members; }
  void converge() { converge(constant(kAllLanes)); }

  // body(warp, mask) returns nothing, or false to wait.
  template <class Body>
  Instruction& emit(Body body) {
    struct Closure final : Action {
      explicit Closure(Body given) : body(std::move(given)) {}
      bool run(Warp& warp, Mask mask) const override {
        if constexpr (std::is_void_v<decltype(body(warp, mask))>) {
          body(warp, mask);
          return true;
        } else {
          return body(warp, mask);
        }
      }
      Body body;
    };
    return append(new Closure(std::move(body)));
  }
  Instruction& emit_nothing();

  // Gives up on the statement unless `holds`.
  static void require(bool holds, std::string_view otherwise = "this form");

 private:
  struct Declared {
    int scope = 0;
    int bits = 0;
  };

  Instruction& append(const Action* owned);
  void split(std::string_view opcode);
  [[nodiscard]] std::optional<Declared> find_register(std::string_view name) const;
  Register slot_of(std::string_view name, Declared declared);
  Slot allocate();

  Program& program_;
  std::map<std::pair<int, std::string_view>, Slot> registers_;
  const Statement* statement_ = nullptr;
  std::string_view opcode_;
  std::vector<std::string_view> modifiers_;
  std::vector<Type> types_;
  Instruction next_;
};

// Each returns false if the opcode isn't its own.
bool decode_integer(Decoder& d);
bool decode_float(Decoder& d);
bool decode_move(Decoder& d);
bool decode_control(Decoder& d);
bool decode_memory(Decoder& d);
bool decode_barrier(Decoder& d);
bool decode_copy(Decoder& d);
bool decode_matrix(Decoder& d);
bool decode_wgmma(Decoder& d);

}  // namespace kiln::emulator
