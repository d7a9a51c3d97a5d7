#include "emulator/decoder.h"

#include <algorithm>
#include <charconv>
#include <utility>

namespace kiln::emulator {
namespace {

struct Unsupported {
  std::string what;
};

std::optional<Type> parse_type(std::string_view word) {
  if (word == "pred") return Type{Type::kBits, 1};
  if (word == "tf32") return Type{Type::kTf32, 32};
  const bool pair = word.ends_with("x2");
  if (pair) word.remove_suffix(2);
  if (word == "bf16") return Type{Type::kBFloat, 16, pair};
  if (word == "e4m3") return Type{Type::kE4M3, 8, pair};
  if (word == "e5m2") return Type{Type::kE5M2, 8, pair};
  if (word.empty() || std::string_view("busf").find(word[0]) == std::string_view::npos) return {};
  int bits = 0;
  if (std::from_chars(word.begin() + 1, word.end(), bits).ptr != word.end()) return {};
  if (bits != 8 && bits != 16 && bits != 32 && bits != 64) return {};
  if (pair && word != "f16") return {};
  return Type{static_cast<Type::Kind>(word[0]), bits, pair};
}

}  // namespace

void Decoder::decode(const Statement& statement) {
  constexpr std::array kFamilies = {decode_move,    decode_float,  decode_integer,
                                    decode_control, decode_memory, decode_barrier,
                                    decode_copy,    decode_matrix, decode_wgmma};
  statement_ = &statement;
  split(statement.opcode);
  const std::size_t before = program_.code.size();
  try {
    require(std::ranges::any_of(kFamilies, [&](auto family) { return family(*this); }),
            "this instruction");
    if (!modifiers_.empty()) require(false, fmt::format(".{} here", modifiers_.front()));
  } catch (const Unsupported& unsupported) {
    program_.code.resize(before);
    next_ = {};
    emit([what = unsupported.what](Warp& warp, Mask mask) {
      warp.fail(first_lane(mask), "the emulator doesn't know " + what);
    });
  }
}

void Decoder::require(bool holds, std::string_view otherwise) {
  if (!holds) throw Unsupported{std::string(otherwise)};
}

void Decoder::split(std::string_view opcode) {
  modifiers_.clear();
  types_.clear();
  opcode_ = opcode.substr(0, opcode.find('.'));
  for (std::size_t at = opcode_.size(); at < opcode.size();) {
    const std::string_view word = opcode.substr(at + 1, opcode.find('.', at + 1) - at - 1);
    at += word.size() + 1;
    if (const std::optional<Type> type = parse_type(word)) {
      types_.push_back(*type);
    } else {
      modifiers_.push_back(word);
    }
  }
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers_, modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

int Decoder::take_one(Words choices) {
  const auto* found = std::ranges::find_if(choices, [&](auto word) { return take(word); });
  return found == choices.end() ? -1 : static_cast<int>(found - choices.begin());
}

std::string_view Decoder::take_prefixed(std::string_view prefix) {
  for (const std::string_view word : modifiers_) {
    if (word.starts_with(prefix) && take(word)) return word.substr(prefix.size());
  }
  return {};
}

void Decoder::ignore(Words modifiers) {
  for (const std::string_view word : modifiers) take(word);
}

void Decoder::ignore_hints() {
  ignore({"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "cluster",
          "gpu", "sys", "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  std::erase_if(modifiers_,
                [](auto word) { return word.starts_with("L1") || word.starts_with("L2"); });
}

Space Decoder::take_space() {
  if (take_one({"shared", "shared::cta", "shared::cluster"}) >= 0) return Space::kShared;
  const int other = take_one({"local", "param", "const", "global"});
  return other < 0 ? Space::kGeneric : static_cast<Space>(other + 2);
}

Type Decoder::type(std::size_t index) const {
  require(index < types_.size(), "these types");
  return types_[index];
}

const Term& Decoder::operand(std::size_t index) const {
  require(index < operands(), "these operands");
  return statement_->operands[index];
}

std::optional<Decoder::Declared> Decoder::find_register(std::string_view name) const {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  for (int at = statement_->scope; at >= 0; at = program_.entry.scopes[at].parent) {
    const auto& registers = program_.entry.scopes[at].registers;
    for (const std::string_view key : {name, stem}) {
      const auto found = registers.find(key);
      if (found != registers.end()) return Declared{at, found->second};
    }
  }
  return std::nullopt;
}

bool Decoder::is_predicate(const Term& term) const {
  const std::optional<Declared> declared = find_register(term.name);
  return declared && declared->bits == 1;
}

Slot Decoder::allocate() { return program_.slots++; }

Register Decoder::slot_of(std::string_view name, Declared declared) {
  const auto [found, added] = registers_.try_emplace({declared.scope, name});
  if (added) {
    found->second = allocate();
    if (declared.bits == 64) allocate();
  }
  return {found->second, declared.bits == 64};
}

Slot Decoder::constant(u64 value) {
  const auto [found, added] = program_.constants.try_emplace(value);
  if (added) {
    found->second = allocate();
    allocate();
  }
  return found->second;
}

Slot Decoder::source(const Term& term) {
  if (term.kind == Term::Kind::kNumber) return constant(term.value);
  if (term.kind == Term::Kind::kReal) {
    const auto single = static_cast<float>(std::bit_cast<double>(term.value));
    return constant(types_.empty() || types_.back() == kF32 ? std::bit_cast<u32>(single)
                                                            : term.value);
  }
  require(term.kind == Term::Kind::kName, "these operands");
  if (const std::optional<Declared> declared = find_register(term.name)) {
    require(term.value == 0, "these operands");
    return next_.reads.emplace_back(slot_of(term.name, *declared).slot);
  }
  if (const auto found = program_.addresses.find(term.name); found != program_.addresses.end()) {
    return constant(found->second.second + term.value);
  }
  const Special special = special_register(term.name);
  require(special != nullptr, term.name);
  const auto [found, added] = program_.specials.try_emplace(special);
  if (added) found->second = allocate();
  return found->second;
}

Register Decoder::dest(const Term& term) {
  const std::optional<Declared> declared =
      term.name == "_" ? Declared{0, 64} : find_register(term.name);
  require(declared.has_value(), "this destination");
  const Register result = slot_of(term.name, *declared);
  next_.writes.push_back(result.slot);
  return result;
}

std::vector<Slot> Decoder::sources(const Term& term) {
  if (term.kind != Term::Kind::kList) return {source(term)};
  std::vector<Slot> slots;
  slots.reserve(term.items.size());
  for (const Term& item : term.items) slots.push_back(source(item));
  return slots;
}

std::vector<Register> Decoder::dests(const Term& term) {
  if (term.kind != Term::Kind::kList) return {dest(term)};
  std::vector<Register> registers;
  registers.reserve(term.items.size());
  for (const Term& item : term.items) registers.push_back(dest(item));
  return registers;
}

std::vector<Slot> Decoder::dest_slots(const Term& term) {
  std::vector<Slot> slots;
  for (const Register& each : dests(term)) slots.push_back(each.slot);
  return slots;
}

Address Decoder::address(std::size_t index, Space space) {
  require(operand(index).kind == Term::Kind::kAddress && !operand(index).items.empty());
  Term base = operand(index).items[0];
  Address result{.space = space, .offset = std::exchange(base.value, 0)};
  result.base = source(base);
  if (const std::optional<Declared> declared = find_register(base.name)) {
    result.wide = declared->bits == 64;
  } else if (space == Space::kGeneric && program_.addresses.contains(base.name)) {
    result.space = program_.addresses.at(base.name).first;
  }
  return result;
}

u64 Decoder::immediate(std::size_t index) const {
  require(operand(index).kind == Term::Kind::kNumber, "these operands");
  return operand(index).value;
}

u32 Decoder::label(std::size_t index) const {
  for (int at = statement_->scope; at >= 0; at = program_.entry.scopes[at].parent) {
    const auto& labels = program_.entry.scopes[at].labels;
    const auto found = labels.find(operand(index).name);
    if (found != labels.end()) return static_cast<u32>(found->second);
  }
  throw Unsupported{"this label"};
}

Instruction& Decoder::append(const Action* owned) {
  next_.action.reset(owned);
  next_.statement = statement_;
  if (const std::optional<Declared> guard = find_register(statement_->guard)) {
    next_.guard = slot_of(statement_->guard, *guard).slot;
    next_.guard_inverted = statement_->guard_inverted;
  }
  return program_.code.emplace_back(std::exchange(next_, {}));
}

Instruction& Decoder::emit_nothing() {
  return emit([](Warp&, Mask) {});
}

}  // namespace kiln::emulator
