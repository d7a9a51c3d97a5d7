#include "binary/cpp_types.h"

#include <cxxabi.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>

#include "base/fail.h"
#include "base/number.h"
#include "base/text.h"

namespace kiln {
namespace {

using enum DataType;

// The first spelling of each type is the one that Kiln writes.
constexpr std::array<std::pair<std::string_view, DataType>, 21> kSpellings = {
    {{"bool", kBool},         {"signed char", kI8},     {"unsigned char", kU8},
     {"short", kI16},         {"unsigned short", kU16}, {"int", kI32},
     {"unsigned int", kU32},  {"long long", kI64},      {"unsigned long long", kU64},
     {"__half", kF16},        {"__nv_bfloat16", kBF16}, {"float", kF32},
     {"double", kF64},        {"__nv_fp8_e4m3", kE4M3}, {"__nv_fp8_e5m2", kE5M2},
     {"char", kI8},           {"unsigned", kU32},       {"long", kI64},
     {"unsigned long", kU64}, {"half", kF16},           {"nv_bfloat16", kBF16}}};

std::string_view unqualified(std::string_view type) {
  for (const std::string_view word : {" restrict", " __restrict", " volatile", " const"}) {
    if (type.ends_with(word)) type.remove_suffix(word.size());
  }
  return type;
}

CppParam parse_param(std::string_view spelling) {
  std::string_view type = unqualified(spelling);
  const bool is_pointer = type.ends_with('*');
  if (is_pointer) type.remove_suffix(1);
  return {std::string(spelling), is_pointer, parse_cpp_type(unqualified(type))};
}

bool agrees(const Param& param, const CppParam& actual) {
  const auto& [spelling, is_pointer, known] = actual;
  if (param.kind == Param::Kind::kStruct) return true;  // any bytes
  // An address may travel in a 64-bit integer, and bytes stand for any element.
  const auto is_address = [](DataType other) { return other == kU64 || other == kI64; };
  if (param.kind == Param::Kind::kPointer && !is_pointer) return !known || is_address(*known);
  if (param.kind != Param::Kind::kPointer && is_pointer) return is_address(param.type);
  if (!known || *known == param.type) return true;
  if (is_pointer && param.type == kU8) return true;
  if (is_floating(*known)) return size_of(*known) == 1 && same_bits(*known, param.type);
  // Kernels that avoid the toolkit's headers hold narrow floats in integers.
  return (is_pointer && size_of(*known) == 1) || same_bits(*known, param.type);
}

}  // namespace

std::string_view cpp_type(DataType type) {
  return std::ranges::find(kSpellings, type, &decltype(kSpellings)::value_type::second)->first;
}

std::optional<DataType> parse_cpp_type(std::string_view name) {
  const auto* found = std::ranges::find(kSpellings, name, &decltype(kSpellings)::value_type::first);
  return found == kSpellings.end() ? std::nullopt : std::optional(found->second);
}

std::string type_name(const Param& param) {
  if (param.kind == Param::Kind::kStruct) return "struct";
  if (param.kind == Param::Kind::kTensorMap) return "tensor_map";
  return std::string(to_string(param.type)) + (param.kind == Param::Kind::kPointer ? "*" : "");
}

std::string demangle(const std::string& mangled) {
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(mangled.c_str(), nullptr, nullptr, nullptr), std::free);
  return plain ? plain.get() : mangled;
}

std::vector<std::string_view> split_arguments(std::string_view list) {
  std::vector<std::string_view> items;
  int depth = 0;
  std::size_t start = 0;
  for (std::size_t at = 0; at < list.size(); ++at) {
    if (std::string_view("(<{[").find(list[at]) != std::string_view::npos) ++depth;
    if (std::string_view(")>}]").find(list[at]) != std::string_view::npos) --depth;
    if (list[at] != ',' || depth != 0) continue;
    items.push_back(trim(list.substr(start, at - start)));
    start = at + 1;
  }
  if (!trim(list).empty()) items.push_back(trim(list.substr(start)));
  return items;
}

CppFunction describe_symbol(const std::string& symbol) {
  // Demangling can take time exponential in the length of a name that no compiler would write.
  const std::string full =
      symbol.starts_with("_Z") && symbol.size() <= 1024 ? demangle(symbol) : "";
  if (!full.ends_with(')')) return {symbol, std::nullopt};
  std::size_t open = full.size() - 1;
  for (int depth = 1; depth > 0 && open > 0;) {
    --open;
    if (full[open] == ')') ++depth;
    if (full[open] == '(') --depth;
  }
  const std::size_t start = full.starts_with("void ") && open > 5 ? 5 : 0;
  const auto params =
      split_arguments(std::string_view(full).substr(open + 1, full.size() - open - 2));
  return {full.substr(start, open - start), std::vector<std::string>(params.begin(), params.end())};
}

std::vector<CppParam> cpp_params(const CompiledKernel& code) {
  std::vector<CppParam> params;
  if (const auto shown = describe_symbol(code.symbol).params) {
    std::ranges::transform(*shown, std::back_inserter(params), parse_param);
  } else {
    std::ranges::transform(split_arguments(code.parameters), std::back_inserter(params),
                           parse_param);
  }
  return params;
}

void check_types(const KernelSpec& spec, const CompiledKernel& code, std::string_view origin) {
  if (!spec.params) return;
  const std::vector<CppParam> types = cpp_params(code);
  if (types.size() != spec.params->size() + spec.scratch.size()) return;
  for (std::size_t i = 0; i < spec.params->size(); ++i) {
    const Param& param = (*spec.params)[i];
    if (agrees(param, types[i])) continue;
    fail(ErrorCode::kBadFormat,
         "kernel {} of {}: parameter {} ({}) is {} in the signature, but {} in the code",
         quote(spec.name), origin, i, param.name, type_name(param), quote(types[i].spelling));
  }
}

}  // namespace kiln
