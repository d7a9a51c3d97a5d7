#include "emulator/program.h"

#include <algorithm>

#include "emulator/decoder.h"

namespace kiln::emulator {
namespace {

// Gives `variable` a place in a space that has `end` bytes so far.
u64 place(const Variable& variable, u64& end) {
  const u64 start = (end + variable.alignment - 1) / variable.alignment * variable.alignment;
  end = start + variable.size;
  return start;
}

void place_module_variables(Module& module) {
  u64 constant_end = 0;
  u64 most = 0;
  for (const Variable& variable : module.syntax.variables) {
    if (variable.space == Space::kGlobal) most += variable.size + variable.alignment;
  }
  module.globals.resize((most + sizeof(Lanes) - 1) / sizeof(Lanes));
  auto global_end = reinterpret_cast<u64>(module.globals.data());
  for (const Variable& variable : module.syntax.variables) {
    if (variable.space == Space::kShared) continue;
    const bool constant = variable.space == Space::kConst;
    const u64 start = place(variable, constant ? constant_end : global_end);
    module.constants.resize(constant_end);
    variable.initial.copy(constant ? &module.constants[start] : reinterpret_cast<char*>(start),
                          variable.size);
    module.addresses[variable.name] = {variable.space, start};
  }
}

void place_variables(Program& program) {
  program.addresses = program.module->addresses;
  const auto add = [&](const Variable& variable, u64& end) {
    program.addresses[variable.name] = {variable.space, place(variable, end)};
  };
  for (const Variable& param : program.entry.params) add(param, program.param_bytes);
  std::vector<Variable> variables = program.module->syntax.variables;
  std::ranges::copy(program.entry.variables, std::back_inserter(variables));
  Variable dynamic{.space = Space::kShared};
  for (const Variable& variable : variables) {
    if (variable.space == Space::kLocal) add(variable, program.local_bytes);
    if (variable.space != Space::kShared) continue;
    if (variable.size != 0) {
      add(variable, program.dynamic_shared_start);
    } else {
      dynamic.alignment = std::max(dynamic.alignment, variable.alignment);
    }
  }
  const u64 start = place(dynamic, program.dynamic_shared_start);
  for (const Variable& variable : variables) {
    if (variable.size == 0) program.addresses[variable.name] = {Space::kShared, start};
  }
}

// Reverse postorder puts each join after both of its arms, wherever the compiler laid them out.
void rank_instructions(std::vector<Instruction>& code) {
  auto rank = static_cast<u32>(code.size());
  std::vector<bool> seen(code.size());
  std::vector<u32> trail = {0};
  seen[0] = true;
  while (!trail.empty()) {
    const u32 pc = trail.back();
    const Instruction& at = code[pc];
    const bool branches = at.kind == Instruction::Kind::kBranch;
    const bool falls = at.guard || (!branches && at.kind != Instruction::Kind::kExit);
    const u32 one = branches ? at.target : pc;
    const u32 other = falls ? pc + 1 : pc;
    const u32 next = seen[std::max(one, other)] ? std::min(one, other) : std::max(one, other);
    if (seen[next]) {
      code[pc].rank = --rank;
      trail.pop_back();
    } else {
      seen[next] = true;
      trail.push_back(next);
    }
  }
}

}  // namespace

Program::Program(std::shared_ptr<Module> owner, const Entry& source)
    : module(std::move(owner)), entry(source), symbol(source.name) {
  place_variables(*this);
  Decoder decoder(*this);
  std::vector<u32> starts;
  for (const Statement& statement : entry.statements) {
    starts.push_back(static_cast<u32>(code.size()));
    decoder.decode(statement);
  }
  static const Statement end{.opcode = "ret", .text = "}"};
  starts.push_back(static_cast<u32>(code.size()));
  decoder.decode(end);
  for (Instruction& instruction : code) instruction.target = starts[instruction.target];
  rank_instructions(code);
}

u64 Program::directive(std::string_view name) const {
  const auto found = entry.directives.find(name);
  if (found == entry.directives.end()) return 0;
  u64 product = 1;
  for (const u64 value : found->second) product *= value;
  return product;
}

std::vector<Kernel> Kernel::load(std::string_view ptx) {
  const auto module = std::make_shared<Module>(ptx);
  place_module_variables(*module);
  std::vector<Kernel> kernels;
  for (const Entry& entry : module->syntax.entries) {
    kernels.emplace_back().program_ = std::make_shared<Program>(module, entry);
  }
  return kernels;
}

const std::string& Kernel::symbol() const { return program_->symbol; }

int Kernel::static_shared_bytes() const {
  return static_cast<int>(program_->dynamic_shared_start - kSharedStart);
}

}  // namespace kiln::emulator
