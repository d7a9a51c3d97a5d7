#include "cli/run_arguments.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <utility>

#include "base/fail.h"
#include "base/number.h"
#include "base/settings.h"
#include "base/text.h"
#include "binary/cpp_types.h"
#include "cli/command.h"
#include "formats/notation.h"
#include "kiln/value.h"
#include "reference/host_element.h"

namespace kiln::cli {
namespace {

using tools::Array;
using Kind = Param::Kind;

constexpr std::int64_t kMaxArrayBytes = std::int64_t{1} << 38;

[[noreturn]] void reject(const Param& param, std::string_view cause) {
  throw UsageError(fmt::format("{} ({}): {}", param.name, type_name(param), cause));
}

template <class T>
std::optional<T> parse_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  T value{};
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || rest != text.data() + text.size()) return std::nullopt;
  return value;
}

std::optional<std::uint64_t> parse_bits(std::string_view text, DataType type) {
  if (type == DataType::kBool) return parse_flag(text);
  const auto fit = [&](auto value) {
    return value ? convert_number(std::bit_cast<std::uint64_t>(*value), Value(*value).type(), type)
                 : std::nullopt;
  };
  if (is_floating(type)) return fit(parse_number<double>(text));
  return is_signed_integer(type) ? fit(parse_number<std::int64_t>(text))
                                 : fit(parse_number<std::uint64_t>(text));
}

Array read_scalar(const Param& param, std::string_view text) {
  auto bits = parse_bits(text, param.type);
  if (!bits && param.signless) bits = parse_bits(text, with_other_sign(param.type));
  if (!bits) reject(param, quote(text) + " isn't a value of that type");
  return {.type = param.type,
          .bytes = {reinterpret_cast<const char*>(&*bits), size_of(param.type)}};
}

Array zeros(const Param& param, std::vector<std::int64_t> shape) {
  auto bytes = static_cast<std::int64_t>(size_of(param.type));
  for (const std::int64_t size : shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes) || bytes > kMaxArrayBytes) {
      reject(param, fmt::format("can't make an array of {} elements", fmt::join(shape, "x")));
    }
  }
  return {param.type, std::move(shape), std::string(static_cast<std::size_t>(bytes), '\0')};
}

void check_type(const Param& param, const Array& array, std::string_view file) {
  if (param.kind == Kind::kStruct) {
    if (array.bytes.size() == param.size) return;
    fail(ErrorCode::kInvalidArgument, "{} has {} bytes, but the struct {} has {}", file,
         array.bytes.size(), param.name, param.size);
  }
  // Bytes stand for anything, Triton's integers have no sign, and NumPy has no bfloat16 or float8.
  const bool same_integers = !is_floating(array.type) && !is_floating(param.type) &&
                             size_of(array.type) == size_of(param.type);
  const bool rounds = tools::is_saved_as_f32(param.type) && array.type == DataType::kF32;
  if (array.type == param.type || param.type == DataType::kU8 || same_integers || rounds) return;
  fail(ErrorCode::kInvalidArgument, "{} holds {}, but {} is {}; save it with that type", file,
       to_string(array.type), param.name, type_name(param));
}

// Rounding to float8 would saturate, or give an infinity, with no other sign.
void check_range(const Param& param, const Array& array, std::string_view file) {
  if (param.type != DataType::kE4M3 && param.type != DataType::kE5M2) return;
  for (std::size_t i = 0; i < array.size(); ++i) {
    const std::uint64_t bits = load_number(&array.bytes[i * size_of(array.type)], array.type);
    if (convert_number(bits, array.type, param.type)) continue;
    fail(ErrorCode::kInvalidArgument, "{} has {}, which is past the range of {} ({})", file,
         format_number(bits, array.type), param.name, type_name(param));
  }
}

HostArgument read_value(const Param& param, std::string_view text, bool declared) {
  HostArgument argument{param};
  if (param.kind == Kind::kScalar) {
    argument.array = read_scalar(param, text);
  } else if (param.kind == Kind::kPointer && text.starts_with("zeros:")) {
    try {
      const Dims shape = tools::parse_sizes(text.substr(6));
      argument.array = zeros(param, {shape.begin(), shape.end()});
    } catch (const Error& error) {
      reject(param, error.what());
    }
  } else if (param.kind != Kind::kPointer || text != "null") {
    argument.file = text;
    argument.array = tools::read_npy(argument.file);
    if (!declared) argument.param.type = argument.array->type;
    check_type(argument.param, *argument.array, text);
    check_range(argument.param, *argument.array, text);
  }
  return argument;
}

// "x=x.npy", "n:i32=5" or "y:f32=zeros:8x8".
HostArgument read_undeclared(std::string_view name, std::string_view text) {
  const std::size_t colon = name.find(':');
  Param param{.name = std::string(name.substr(0, colon)), .role = Role::kInout};
  if (!is_identifier(param.name)) throw UsageError(quote(param.name) + " isn't an identifier");
  const auto type =
      colon == std::string_view::npos ? std::nullopt : parse_data_type(name.substr(colon + 1));
  const bool made = text.starts_with("zeros:");
  if (!type && (colon != std::string_view::npos || made || parse_number<double>(text))) {
    throw UsageError(fmt::format("the kernel has no signature, so give {0} a type: {0}:i32={1}",
                                 param.name, text));
  }
  if (type) param.type = *type;
  if (type && !made) param.kind = Kind::kScalar;
  return read_value(param, text, false);
}

std::vector<std::pair<std::string, std::string>> split(std::span<const std::string> words) {
  std::vector<std::pair<std::string, std::string>> pairs;
  for (const std::string& word : words) {
    const std::size_t equals = word.find('=');
    if (equals == std::string::npos)
      throw UsageError("expected NAME=VALUE, but got " + quote(word));
    const std::string name = word.substr(0, equals);
    for (const auto& [earlier, text] : pairs) {
      if (earlier.substr(0, earlier.find(':')) != name.substr(0, name.find(':'))) continue;
      throw UsageError(quote(name) + " is given twice");
    }
    pairs.emplace_back(name, word.substr(equals + 1));
  }
  return pairs;
}

bool can_be_made(const Param& param) {
  return !param.count.empty() && (param.role == Role::kOutput || param.role == Role::kWorkspace);
}

// Makes the outputs and workspaces that weren't given, and refuses arrays that the kernel would
// overrun.
void apply_counts(const KernelData& kernel, std::vector<HostArgument>& arguments,
                  const std::function<int()>& sm_count) {
  std::vector<std::int64_t> scalars;
  scalars.reserve(arguments.size());
  for (const auto& [param, array, file] : arguments) {
    const bool scalar = param.kind == Kind::kScalar;
    scalars.push_back(
        scalar ? static_cast<std::int64_t>(load_number(array->bytes.data(), param.type)) : 0);
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    auto& [param, array, file] = arguments[i];
    const auto& expression = kernel.expressions.counts[i];
    if (!expression) continue;
    const bool by_device = param.count.find("sm_count") != std::string::npos;
    const std::int64_t count = expression->evaluate(scalars, by_device ? sm_count() : 0);
    if (!array && can_be_made(param)) array = zeros(param, {count});
    if (!array) continue;
    const std::size_t has = param.type == DataType::kU8 ? array->bytes.size() : array->size();
    if (std::cmp_less(has, count)) {
      fail(ErrorCode::kInvalidArgument, "{} has {} elements, but the kernel uses {} = {}",
           file.empty() ? param.name : param.name + "=" + file.string(), has, param.count, count);
    }
  }
}

}  // namespace

std::vector<HostArgument> read_arguments(const KernelData& kernel,
                                         std::span<const std::string> words,
                                         const std::function<int()>& sm_count) {
  const auto given = split(words);
  std::vector<HostArgument> arguments;
  if (!kernel.spec.params) {
    for (const auto& [name, text] : given) arguments.push_back(read_undeclared(name, text));
    return arguments;
  }
  std::vector<std::string_view> names;
  for (const Param& param : *kernel.spec.params) names.emplace_back(param.name);
  for (const auto& [name, text] : given) {
    if (std::ranges::count(names, name) > 0) continue;
    throw UsageError(fmt::format("{} takes no {}{}; it takes {}", kernel.spec.name, quote(name),
                                 suggestion(name, names), fmt::join(names, ", ")));
  }
  for (const Param& param : *kernel.spec.params) {
    const auto word = std::ranges::find(given, param.name, &decltype(given)::value_type::first);
    if (word == given.end() && !can_be_made(param)) reject(param, "no value is given");
    arguments.push_back(word == given.end() ? HostArgument{param}
                                            : read_value(param, word->second, true));
  }
  apply_counts(kernel, arguments, sm_count);
  return arguments;
}

Array converted(const Array& array, DataType type) {
  Array result{type, array.shape, std::string(array.size() * size_of(type), '\0')};
  for (std::int64_t i = 0; std::cmp_less(i, array.size()); ++i) {
    conv::store_element(type, result.bytes.data(), i,
                        conv::load_element(array.type, array.bytes.data(), i));
  }
  return result;
}

}  // namespace kiln::cli
