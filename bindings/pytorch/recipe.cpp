#include "pytorch/recipe.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <unordered_map>

namespace kiln::pytorch {
namespace {

using conv::Pass;
using Json = nlohmann::json;

constexpr std::size_t kMaxRecipes = 4096;
constexpr std::size_t kMaxInputs = 32;

template <class Enum>
Enum read_name(const Json& part, const char* key, Enum usual,
               std::optional<Enum> (*parse)(std::string_view)) {
  if (!part.contains(key)) return usual;
  const auto name = part[key].get<std::string>();
  if (const std::optional<Enum> value = parse(name)) return *value;
  throw Error(ErrorCode::kInvalidArgument, fmt::format("a layer's {} can't be '{}'", key, name));
}

Dims read_dims(const Json& part, const char* key) {
  Dims values;
  for (const Json& value : part.value(key, Json::array()))
    values.push_back(value.get<std::int64_t>());
  return values;
}

struct ActivationFields {
  conv::Activation kind;
  std::optional<double> coefficient;
  std::string expression;
};

ActivationFields read_activation(const Json& part) {
  const Json fields = part.value("activation", Json::object());
  return {read_name(fields, "name", conv::Activation::kIdentity, conv::parse_activation),
          fields.contains("coefficient") ? std::optional(fields["coefficient"].get<double>())
                                         : std::nullopt,
          fields.value("expression", "")};
}

// A tensor is given as its place among the operator's inputs.
void read_inputs(Recipe& recipe, const Json& part,
                 std::initializer_list<std::pair<const char*, OperandId>> names) {
  for (const auto& [key, id] : names) {
    if (!part.contains(key)) continue;
    const std::size_t place = std::min(part[key].get<std::size_t>(), kMaxInputs);
    recipe.inputs.resize(std::max(recipe.inputs.size(), place + 1));
    if (std::exchange(recipe.inputs[place], id) != 0)
      throw Error(ErrorCode::kInvalidArgument, fmt::format("input {} has two uses", place));
  }
}

void read_epilogue(Recipe& recipe, const Json& owner, bool second) {
  const Json part = owner.value("epilogue", Json::object());
  read_inputs(recipe, part,
              {{"scale", second ? conv::kScale1 : conv::kScale},
               {"bias", second ? conv::kBias1 : conv::kBias},
               {"residual", second ? conv::kZ1 : conv::kZ}});
  const auto [kind, coefficient, expression] = read_activation(part);
  conv::Epilogue& epilogue = second ? recipe.problem.second->epilogue : recipe.problem.epilogue;
  conv::Scalars& numbers = second ? recipe.numbers.second : recipe.numbers.scalars;
  epilogue = {.activation = kind,
              .expression = expression,
              .residual_after_activation = part.value("residual_after_activation", false)};
  numbers = {.alpha = part.value("alpha", 1.0),
             .beta = part.contains("residual") ? part.value("beta", 1.0) : 0,
             .gamma = part.value("gamma", 1.0),
             .coefficient = coefficient};
}

void read_prologue(Recipe& recipe, const Json& part) {
  read_inputs(recipe, part, {{"a", conv::kPrologueA}, {"b", conv::kPrologueB}});
  const auto [kind, coefficient, expression] = read_activation(part);
  recipe.problem.prologue = {.activation = kind, .expression = expression};
  recipe.numbers.scalars.prologue_coefficient = coefficient;
}

void read_channel_norm(Recipe& recipe, const Json& part) {
  read_inputs(recipe, part,
              {{"weight", conv::kChannelNormWeight}, {"bias", conv::kChannelNormBias}});
  const ActivationFields activation = read_activation(part);
  recipe.problem.channel_norm = {
      .norm = read_name(part, "norm", conv::Norm::kRms, conv::parse_norm),
      .activation = activation.kind,
      .in_place = part.value("in_place", false)};
  recipe.numbers.scalars.norm_coefficient = activation.coefficient;
  if (!recipe.problem.channel_norm->in_place) recipe.outputs.push_back(conv::kNormalized);
}

void read_statistics(Recipe& recipe, const Json& part) {
  read_inputs(recipe, part, {{"weight", conv::kNormWeight}, {"bias", conv::kNormBias}});
  recipe.problem.statistics = {.per = read_name(part, "per", conv::Per::kChannel, conv::parse_per),
                               .norm_groups = part.value("norm_groups", std::int64_t{0})};
  recipe.outputs.insert(recipe.outputs.end(), {conv::kMean, conv::kVariance});
  if (recipe.problem.statistics->norm_groups != 0)
    recipe.outputs.insert(recipe.outputs.end(), {conv::kNextA, conv::kNextB});
}

void read_derivative(Recipe& recipe, const Json& part) {
  read_inputs(recipe, part,
              {{"raw", conv::kRaw},
               {"activated", conv::kActivated},
               {"a", conv::kRawA},
               {"b", conv::kRawB},
               {"mean", conv::kMean},
               {"variance", conv::kVariance},
               {"weight", conv::kNormWeight}});
  const ActivationFields activation = read_activation(part);
  conv::Derivative& derivative = recipe.problem.derivative.emplace();
  derivative.activation = activation.kind;
  derivative.norm_groups = part.value("norm_groups", std::int64_t{0});
  derivative.bias_gradient = part.value("bias_gradient", false);
  recipe.numbers.scalars.derivative_coefficient = activation.coefficient;
  if (derivative.norm_groups != 0) {
    recipe.outputs.insert(recipe.outputs.end(), {conv::kNormWeightGradient, conv::kNormBiasGradient,
                                                 conv::kNextP, conv::kNextQ, conv::kNextR});
  }
  if (derivative.bias_gradient) recipe.outputs.push_back(conv::kBiasGradient);
}

void read_norm_backward(Recipe& recipe, const Json& part) {
  read_inputs(recipe, part,
              {{"raw", conv::kSourceRaw},
               {"mean", conv::kSourceMean},
               {"p", conv::kSourceP},
               {"q", conv::kSourceQ},
               {"r", conv::kSourceR}});
  recipe.problem.norm_backward = conv::NormBackward{};
  recipe.outputs.push_back(conv::kRawGradient);
}

void read_quantization(Recipe& recipe, const Json& part) {
  read_inputs(recipe, part,
              {{"source_scale", conv::kSourceScale}, {"filter_scale", conv::kFilterScale}});
  recipe.quantized = true;
}

Recipe read_recipe(const Json& layer) {
  Recipe recipe;
  conv::Problem& problem = recipe.problem;
  if (layer.value("filter_gradient", false)) {
    problem.pass = Pass::kBackwardFilter;
    read_inputs(recipe, layer, {{"x", conv::kX}, {"weight", conv::kDy}});
    recipe.outputs = {conv::kDw};
  } else {
    const bool transposed = layer.value("transposed", false);
    problem.pass = transposed ? Pass::kBackwardData : Pass::kForward;
    read_inputs(recipe, layer, {{"x", transposed ? conv::kDy : conv::kX}, {"weight", conv::kW}});
    recipe.outputs = {transposed ? conv::kDx : conv::kY};
  }
  problem.window = {
      .stride = read_dims(layer, "stride"),
      .pad_low = read_dims(layer, "pad_low"),
      .pad_high = read_dims(layer, "pad_high"),
      .dilation = read_dims(layer, "dilation"),
      .groups = layer.value("groups", std::int64_t{1}),
      .padding = read_name(layer, "padding", conv::Padding::kZeros, conv::parse_padding),
      .upsample = read_dims(layer, "upsample")};
  read_epilogue(recipe, layer, false);
  if (layer.contains("prologue")) read_prologue(recipe, layer["prologue"]);
  if (layer.contains("second")) {
    problem.second = conv::SecondConvolution{};
    read_inputs(recipe, layer["second"], {{"weight", conv::kW1}});
    read_epilogue(recipe, layer["second"], true);
  }
  if (layer.contains("channel_norm")) read_channel_norm(recipe, layer["channel_norm"]);
  if (layer.contains("statistics")) read_statistics(recipe, layer["statistics"]);
  if (layer.contains("derivative")) read_derivative(recipe, layer["derivative"]);
  if (layer.contains("norm_backward")) read_norm_backward(recipe, layer["norm_backward"]);
  if (layer.contains("quantization")) read_quantization(recipe, layer["quantization"]);
  recipe.numbers.scalars.epsilon = layer.value("epsilon", recipe.numbers.scalars.epsilon);
  if (!layer.value("channels_last", true)) recipe.format = conv::Layout::kChannelsFirst;
  if (!layer.contains("x") || !layer.contains("weight") || std::ranges::count(recipe.inputs, 0) > 0)
    throw Error(ErrorCode::kInvalidArgument, "a layer needs x, a weight, and a use for each input");
  return recipe;
}

struct TextHash : std::hash<std::string_view> {
  using is_transparent = void;
};

}  // namespace

const Recipe& Recipe::parse(std::string_view options) {
  thread_local std::unordered_map<std::string, Recipe, TextHash, std::equal_to<>> known;
  if (const auto found = known.find(options); found != known.end()) return found->second;
  if (known.size() == kMaxRecipes) known.clear();
  try {
    return known.emplace(options, read_recipe(Json::parse(options))).first->second;
  } catch (const Json::exception& error) {
    throw Error(ErrorCode::kInvalidArgument,
                fmt::format("a layer's options are invalid: {}", error.what()));
  }
}

}  // namespace kiln::pytorch
