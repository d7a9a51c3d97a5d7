#include <cmath>

#include "emulator/ops/formats.h"
#include "emulator/ops/lanewise.h"

namespace kiln::emulator {
namespace {

using Function = double (*)(double, double, double);

// A NaN loses to a number, and -0 is below +0.
double least(double a, double b) {
  return std::isnan(b) || a < b || (a == b && std::signbit(a)) ? a : b;
}

// What the GPU only approximates is exact here.
const std::map<std::string_view, Function>& functions() {
  static const std::map<std::string_view, Function> table = {
      {"add", [](double a, double b, double) { return a + b; }},
      {"sub", [](double a, double b, double) { return a - b; }},
      {"mul", [](double a, double b, double) { return a * b; }},
      {"div", [](double a, double b, double) { return a / b; }},
      {"fma", [](double a, double b, double c) { return std::fma(a, b, c); }},
      {"mad", [](double a, double b, double c) { return std::fma(a, b, c); }},
      {"min", [](double a, double b, double) { return least(a, b); }},
      {"max", [](double a, double b, double) { return -least(-a, -b); }},
      {"neg", [](double a, double, double) { return -a; }},
      {"abs", [](double a, double, double) { return std::abs(a); }},
      {"copysign", [](double a, double b, double) { return std::copysign(b, a); }},
      {"rcp", [](double a, double, double) { return 1 / a; }},
      {"sqrt", [](double a, double, double) { return std::sqrt(a); }},
      {"rsqrt", [](double a, double, double) { return 1 / std::sqrt(a); }},
      {"ex2", [](double a, double, double) { return std::exp2(a); }},
      {"lg2", [](double a, double, double) { return std::log2(a); }},
      {"sin", [](double a, double, double) { return std::sin(a); }},
      {"cos", [](double a, double, double) { return std::cos(a); }},
      {"tanh", [](double a, double, double) { return std::tanh(a); }}};
  return table;
}

// What inner loops are made of.
template <class T>
bool decode_quickly(Decoder& d, std::string_view op) {
  if (op == "add") {
    lanewise<T, T>(d, std::plus<T>());
  } else if (op == "sub") {
    lanewise<T, T>(d, std::minus<T>());
  } else if (op == "mul") {
    lanewise<T, T>(d, std::multiplies<T>());
  } else if (op == "fma") {
    lanewise<T, T, T>(d, [](T a, T b, T c) { return std::fma(a, b, c); });
  } else {
    return false;
  }
  return true;
}

// Emits compute(a, b, c) on the bits of each element of the active lanes.
template <class Compute>
void elementwise(Decoder& d, Type out, Rounding rounding, std::array<Slot, 3> in, Compute compute) {
  d.emit([=, dest = d.dest(0)](Warp& warp, Mask mask) {
    const RoundingScope scope(rounding);
    for_lanes(mask, [&](int lane) {
      const u64 a = warp.wide(in[0], lane), b = warp.wide(in[1], lane), c = warp.wide(in[2], lane);
      u64 bits = compute(a, b, c);
      if (out.pair) bits |= compute(a >> 16, b >> 16, c >> 16) << 16;
      warp[dest.slot][lane] = static_cast<u32>(bits);
      if (dest.wide) warp[dest.slot + 1][lane] = bits >> 32;
    });
  });
}

std::array<Slot, 3> sources_of(Decoder& d) {
  std::array<Slot, 3> in{};
  for (std::size_t i = 0; i < 3; ++i) in[i] = d.source(i + 1 < d.operands() ? i + 1 : 1);
  return in;
}

void decode_arithmetic(Decoder& d, Function function) {
  const Type type = d.type();
  const Finish finish(d);
  d.ignore({"approx", "full"});
  if (finish.plain() && type.bits == 32 && decode_quickly<float>(d, d.opcode())) return;
  if (finish.plain() && type.bits == 64 && decode_quickly<double>(d, d.opcode())) return;
  const bool keeps_nan = d.take("NaN");
  elementwise(d, type, finish.rounding, sources_of(d), [=](u64 a, u64 b, u64 c) {
    const double x = finish.input(type, a), y = finish.input(type, b);
    const bool nan = keeps_nan && std::isunordered(x, y);
    return finish.result(type, nan ? x + y : function(x, y, finish.input(type, c)));
  });
}

void decode_comparison(Decoder& d) {
  const Type type = d.type();
  const Finish finish(d);
  const u32 accepted = take_comparison(d);
  Decoder::require(!type.pair && d.operands() == 3);
  elementwise(d, type, Rounding::kNearest, sources_of(d), [=](u64 a, u64 b, u64) -> u64 {
    return (relate(finish.input(type, a), finish.input(type, b)) & accepted) != 0;
  });
}

// Saturates, and turns a NaN into zero.
u64 to_integer(Type type, double value) {
  const bool is_signed = type.kind == Type::kSigned;
  const u64 most = ~u64{0} >> (64 - type.bits + (is_signed ? 1 : 0));
  const double limit = std::ldexp(1.0, type.bits - (is_signed ? 1 : 0));
  if (value >= limit) return most;
  if (value > 0) return static_cast<u64>(value);
  if (!is_signed || std::isnan(value)) return 0;
  return value <= -limit ? ~most : static_cast<i64>(value);
}

void decode_conversion(Decoder& d) {
  const Type to = d.type(0), from = d.type(1);
  Finish finish(d);
  const int whole = d.take_one({"rni", "rzi", "rmi", "rpi"});
  if (whole >= 0) finish.rounding = static_cast<Rounding>(whole);
  if (to == kF32 && from == kF16 && finish.plain()) {
    lanewise<u32>(d, [](u32 bits) { return widen_f16(bits); });
    return;
  }
  Decoder::require(!to.pair || to.bits != 8 || finish.finite, "this without .satfinite");
  const auto convert = [=](u64 bits) {
    double value = 0;
    if (from.is_float()) {
      value = finish.input(from, bits);
    } else if (from.kind == Type::kSigned) {
      value = static_cast<double>(static_cast<i64>(extend(bits, from.bits, true)));
    } else {
      value = static_cast<double>(extend(bits, from.bits, false));
    }
    if (whole >= 0) value = std::nearbyint(value);
    return to.is_float() ? finish.result(to, value) : to_integer(to, value);
  };
  elementwise(d, Type(), finish.rounding, sources_of(d), [=](u64 a, u64 b, u64) {
    if (from.pair) return convert(a >> from.bits) << to.bits | convert(a);
    return to.pair ? convert(a) << to.bits | convert(b) : convert(a);
  });
}

}  // namespace

bool decode_float(Decoder& d) {
  const std::string_view op = d.opcode();
  if (op == "cvt") {
    decode_conversion(d);
  } else if (op == "setp" && d.type().is_float()) {
    decode_comparison(d);
  } else if (functions().contains(op) && d.type().is_float()) {
    decode_arithmetic(d, functions().at(op));
  } else {
    return false;
  }
  return true;
}

}  // namespace kiln::emulator
