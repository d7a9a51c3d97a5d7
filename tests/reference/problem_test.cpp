#include <gtest/gtest.h>

#include <functional>
#include <set>

#include "kiln/conv/problem.h"
#include "kiln/error.h"

namespace kiln::conv {
namespace {

using Change = std::function<void(Problem&)>;

Problem sample() {
  return {.x = {DataType::kF16, {2, 4, 9, 7}},
          .w = {DataType::kF16, {6, 2, 3, 2}},
          .y = {DataType::kF16, {2, 6, 5, 4}},
          .window = {.stride = {2}, .pad_low = {1}, .groups = 2}};
}

SecondConvolution pointwise() {
  return {{DataType::kF16, {8, 6, 1, 1}}, {DataType::kF16, {2, 8, 5, 4}}};
}

std::string refusal(const Change& change) {
  Problem problem = sample();
  change(problem);
  try {
    validated(problem);
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::kInvalidArgument);
    return error.what();
  }
  return "accepted";
}

TEST(Tensor, PacksInEitherLayout) {
  EXPECT_EQ(Tensor::packed(DataType::kF32, {2, 3, 4, 5}, Layout::kChannelsFirst).strides,
            (Dims{60, 20, 5, 1}));
  EXPECT_EQ(Tensor::packed(DataType::kF32, {2, 3, 4, 5}, Layout::kChannelsLast).strides,
            (Dims{60, 1, 15, 3}));
  EXPECT_EQ((Tensor{DataType::kF32, {2, 3, 4}}).span_bytes(), 96);
  EXPECT_EQ((Tensor{DataType::kF16, {2, 3, 4}, {100, 0, 2}}).span_bytes(), 214);
  EXPECT_EQ((Tensor{DataType::kF16, {0, 3, 4}}).span_bytes(), 0);
}

TEST(Shapes, TransposedUndoesForward) {
  const Window window{.stride = {2, 3}, .pad_low = {1, 0}, .pad_high = {0, 2}, .dilation = {2, 1}};
  EXPECT_EQ(output_shape({1, 4, 11, 10}, {6, 4, 3, 2}, window), (Dims{1, 6, 4, 4}));
  EXPECT_EQ(transposed_shape({1, 6, 4, 4}, {6, 4, 3, 2}, window), (Dims{1, 4, 10, 9}));
  EXPECT_EQ(transposed_shape({1, 6, 4, 4}, {6, 4, 3, 2}, window, {1}), (Dims{1, 4, 11, 10}));
  EXPECT_THROW(transposed_shape({1, 6, 4, 4}, {6, 4, 3, 2}, window, {2}), Error);
  EXPECT_THROW(transposed_shape({1, 5, 4, 4}, {6, 4, 3, 2}, window), Error);
  EXPECT_THROW(transposed_shape({1, 6, 1}, {6, 4, 1}, {.pad_low = {3}}), Error);
}

TEST(Validated, SpellsOutTheDefaultsOnce) {
  const Problem problem = validated(sample());
  EXPECT_EQ(problem.x.strides, (Dims{252, 63, 7, 1}));
  EXPECT_EQ(problem.window,
            (Window{{2, 2}, {1, 1}, {1, 1}, {1, 1}, 2, false, Padding::kZeros, {1, 1}}));
  EXPECT_EQ(problem.epilogue.vector_type, DataType::kF16);
  EXPECT_EQ(validated(problem), problem);
}

TEST(Validated, AcceptsWhatIsOddButValid) {
  const std::vector<Change> changes = {
      [](Problem& p) { p.x.strides = {0, 0, 1, 1}; },
      [](Problem& p) { p.x.shape[0] = p.y.shape[0] = 0; },
      [](Problem& p) { p.x.shape[0] = p.y.shape[0] = 1, p.y.strides = {0, 20, 4, 1}; },
      [](Problem& p) { p.pass = Pass::kBackwardFilter, p.w.type = DataType::kF32; },
      [](Problem& p) { p = {.pass = Pass::kBackwardBias, .y = p.y}; },
      [](Problem& p) { p.second = pointwise(), p.y.strides = {0, 0, 0, 0}; },
  };
  for (const Change& change : changes) EXPECT_EQ(refusal(change), "accepted");
}

TEST(Validated, NamesTheFieldAndItsValues) {
  constexpr std::int64_t kVast = std::int64_t{1} << 59;
  const std::vector<std::pair<Change, std::string>> cases = {
      {[](Problem& p) { p.x.shape = {2, 4}; }, "x.shape is [2x4]"},
      {[](Problem& p) { p.x.shape[1] = 0; }, "x.shape is 2x0x9x7, but axis 1"},
      {[](Problem& p) { p.x.shape[2] = kVast; }, "over 2^60 elements"},
      {[](Problem& p) { p.x.strides = {1, 1, kVast, 1}; }, "x spans over 2^60 bytes"},
      {[](Problem& p) { p.x.strides = {1, 2}; }, "x.strides is 1x2"},
      {[](Problem& p) { p.x.strides = {1, 1, -1, 1}; }, "none may be negative"},
      {[](Problem& p) { p.x.type = DataType::kU8; }, "x.type is u8"},
      {[](Problem& p) { p.w.type = DataType::kF32; }, "w.type is f32, but x is f16"},
      {[](Problem& p) { p.w.shape = {6, 2, 3}; }, "w.shape is 6x2x3, but needs as many axes"},
      {[](Problem& p) { p.w.shape[0] = 5; }, "5 output channels don't divide into 2 groups"},
      {[](Problem& p) { p.w.shape[1] = 4; }, "takes 4 channels in each of 2 groups"},
      {[](Problem& p) { p.y.shape[3] = 5; }, "y.shape is 2x6x5x5, but input 2x4x9x7"},
      {[](Problem& p) { p.y.strides = {120, 20, 3, 1}; }, "y is the output, but its axes overlap"},
      {[](Problem& p) { p.pass = Pass::kBackwardData, p.x.strides = {0, 63, 7, 1}; },
       "x is the output"},
      {[](Problem& p) { p.window.stride = {0}; }, "window.stride is 0"},
      {[](Problem& p) { p.window.pad_high = {1, 1, 1}; }, "window.pad_high is 1x1x1"},
      {[](Problem& p) { p.window.pad_low = {-1}; }, "window.pad_low is -1"},
      {[](Problem& p) { p.window.dilation = {6}; }, "covers 13 on spatial axis 0"},
      {[](Problem& p) { p.window.groups = 0; }, "window.groups is 0"},
      {[](Problem& p) { p.epilogue.vector_type = DataType::kF64; }, "vector_type is f64"},
      {[](Problem& p) { p.epilogue.residual = p.x; }, "residual.shape is 2x4x9x7"},
      {[](Problem& p) { p.epilogue.expression = "v"; }, "the activation is identity"},
      {[](Problem& p) { p.epilogue.activation = Activation::kExpression; }, "expression is \"\""},
      {[](Problem& p) { p.pass = Pass::kBackwardFilter, p.epilogue.bias = true; },
       "epilogue.bias is set"},
      {[](Problem& p) { p.pass = Pass::kBackwardData, p.second = pointwise(); }, "second is set"},
      {[](Problem& p) { p.second = pointwise(), p.second->y.shape[1] = 7; },
       "second.y.shape is 2x7x5x4"},
      {[](Problem& p) { p.window.padding = Padding{4}; }, "window.padding is 4"},
      {[](Problem& p) { p.window.padding = Padding::kReflect, p.window.pad_high = {7}; },
       "reflect, which adds at most 6 to a size of 7, but spatial axis 1 is padded by 7"},
      {[](Problem& p) { p.window.padding = Padding::kCircular, p.window.pad_low = {10, 1}; },
       "circular, which adds at most 9 to a size of 9"},
      {[](Problem& p) { p.window.upsample = {0}; }, "window.upsample is 0"},
      {[](Problem& p) { p.window.upsample = {2, 2, 2}; }, "window.upsample is 2x2x2"},
      {[](Problem& p) { p.window.upsample = {kVast}; }, "over 2^60 pixels"},
      {[](Problem& p) { p.window.upsample = {2}; }, "give 2x6x9x8"},
      {[](Problem& p) { p.second = pointwise(), p.second->window.upsample = {0}; },
       "second.window.upsample is 0"},
      {[](Problem& p) { p.prologue = {.per = Per{2}}; }, "prologue.per is 2"},
      {[](Problem& p) { p.prologue = {.activation = Activation{10}}; },
       "prologue.activation is 10"},
      {[](Problem& p) { p.prologue = {.expression = "x"}; }, "prologue.expression is \"x\""},
      {[](Problem& p) { p.prologue = {.activation = Activation::kExpression}; },
       "prologue.expression is \"\""},
      {[](Problem& p) { p.pass = Pass::kBackwardBias, p.prologue = {.a = true}; },
       "prologue is set, but bgrad takes none"},
      {[](Problem& p) { p.pass = Pass::kBackwardFilter, p.channel_norm.emplace(); },
       "channel_norm is set, but wgrad takes none"},
      {[](Problem& p) { p.channel_norm = {.norm = Norm{3}}; }, "channel_norm.norm is 3"},
      {[](Problem& p) { p.channel_norm = {.activation = Activation::kExpression}; },
       "channel_norm.activation may not be an expression"},
      {[](Problem& p) { p.pass = Pass::kBackwardBias, p.statistics.emplace(); },
       "statistics is set, but bgrad takes none"},
      {[](Problem& p) { p.statistics = {.per = Per{2}}; }, "statistics.per is 2"},
      {[](Problem& p) { p.statistics = {.norm_groups = -1}; }, "norm_groups is -1"},
      {[](Problem& p) { p.statistics = {.norm_groups = 4}; }, "divide the 6 output channels"},
      {[](Problem& p) { p.pass = Pass::kBackwardData, p.statistics = {.norm_groups = 3}; },
       "divide the 4 output channels"},
      {[](Problem& p) { p.second = pointwise(), p.statistics = {.norm_groups = 3}; },
       "divide the 8 output channels"},
      {[](Problem& p) { p.statistics = {.affine = true}; }, "statistics.affine is set"},
      {[](Problem& p) { p.x.shape[0] = p.y.shape[0] = 0, p.statistics.emplace(); },
       "an empty batch has no mean"},
      {[](Problem& p) { p.derivative = {.activation = Activation::kGelu, .from_result = true}; },
       "the result of gelu doesn't give its derivative"},
      {[](Problem& p) { p.derivative = {.norm_groups = 4}; }, "derivative.norm_groups is 4"},
      {[](Problem& p) { p.derivative = Derivative{}, p.statistics = Statistics{}; },
       "rules out a channel norm and statistics"},
      {[](Problem& p) { p.derivative = Derivative{}, p.pass = Pass::kBackwardFilter; },
       "derivative is set, but wgrad takes none"},
      {[](Problem& p) { p.norm_backward = NormBackward{}, p.second = pointwise(); },
       "a pair takes neither"},
      {[](Problem& p) { p.norm_backward = NormBackward{}, p.x.strides = {0, 63, 7, 1}; },
       "raw_gradient is the output, but its axes overlap"},
  };
  for (const auto& [change, expected] : cases) {
    const std::string message = refusal(change);
    EXPECT_NE(message.find(expected), std::string::npos) << message << "\nlacks " << expected;
  }
}

TEST(Validated, DropsWhatAPrologueDoesNotUse) {
  Problem problem = sample();
  problem.prologue = {.per = Per::kImageAndChannel};
  EXPECT_EQ(validated(problem), validated(sample()));
}

TEST(Operands, AreListedWithTheirTypesAndShapesAndTheMainOutputFirst) {
  Problem problem = sample();
  problem.second = pointwise();
  problem.prologue = {.b = true, .per = Per::kImageAndChannel};
  problem.channel_norm = {.weight = true};
  problem.statistics = {.norm_groups = 2, .affine = true};
  std::string list;
  for (const auto& [id, name, role, tensor] : operands_of(problem)) {
    list += static_cast<char>(id) + std::string(role == Role::kInput ? "<" : ">") +
            std::string(to_string(tensor.type)) + ":" + to_string(tensor.shape) + " ";
  }
  EXPECT_EQ(list,
            "y>f16:2x8x5x4 n>f16:2x8x5x4 m>f32:8 v>f32:8 P>f32:8 Q>f32:8 x<f16:2x4x9x7 "
            "w<f16:6x2x3x2 q<f32:2x4 W<f16:8x6x1x1 g<f16:8 G<f16:8 H<f16:8 ");
}

TEST(Describe, TellsEveryFieldApartOnOneLine) {
  const auto expression = [](const char* text) {
    return [=](Problem& p) {
      p.epilogue = {.activation = Activation::kExpression, .expression = text};
    };
  };
  const std::vector<Change> changes = {
      [](Problem&) {},
      [](Problem& p) { p.pass = Pass::kBackwardData; },
      [](Problem& p) { p.x.strides = {0, 63, 7, 1}; },
      [](Problem& p) { p.w.strides = {0, 6, 2, 1}; },
      [](Problem& p) { p.y.strides = {200, 20, 4, 1}; },
      [](Problem& p) { p.window.pad_high = {2, 1}; },
      [](Problem& p) { p.window.dilation = {1, 2}; },
      [](Problem& p) { p.window.flip = true; },
      [](Problem& p) { p.epilogue.bias = true; },
      [](Problem& p) { p.epilogue.scale = true; },
      [](Problem& p) { p.epilogue.vector_type = DataType::kF32; },
      [](Problem& p) { p.epilogue.residual = p.y; },
      [](Problem& p) { p.epilogue.activation = Activation::kGelu; },
      [](Problem& p) { p.epilogue.propagate_nan = false; },
      [](Problem& p) { p.epilogue.residual_after_activation = true; },
      [](Problem& p) { p.math = MathMode::kAllowTf32; },
      [](Problem& p) { p.second = pointwise(); },
      [](Problem& p) { p.second = pointwise(), p.second->epilogue.bias = true; },
      [](Problem& p) { p.window.padding = Padding::kReflect; },
      [](Problem& p) { p.window.padding = Padding::kCircular; },
      [](Problem& p) { p.window.upsample = {2, 1}, p.y.shape[2] = 9; },
      [](Problem& p) { p.second = pointwise(), p.second->window.padding = Padding::kReflect; },
      [](Problem& p) { p.prologue = {.a = true}; },
      [](Problem& p) { p.prologue = {.b = true}; },
      [](Problem& p) { p.prologue = {.b = true, .per = Per::kImageAndChannel}; },
      [](Problem& p) { p.prologue = {.b = true, .activation = Activation::kSilu}; },
      [](Problem& p) { p.prologue = {.activation = Activation::kExpression, .expression = "x"}; },
      [](Problem& p) { p.prologue = {.activation = Activation::kExpression, .expression = "x\n"}; },
      [](Problem& p) { p.channel_norm.emplace(); },
      [](Problem& p) { p.channel_norm = {.norm = Norm::kLayer}; },
      [](Problem& p) { p.channel_norm = {.weight = true}; },
      [](Problem& p) { p.channel_norm = {.bias = true}; },
      [](Problem& p) { p.channel_norm = {.activation = Activation::kSilu}; },
      [](Problem& p) { p.channel_norm = {.in_place = true}; },
      [](Problem& p) { p.statistics.emplace(); },
      [](Problem& p) { p.statistics = {.per = Per::kImageAndChannel}; },
      [](Problem& p) { p.statistics = {.norm_groups = 2}; },
      [](Problem& p) { p.statistics = {.norm_groups = 2, .affine = true}; },
      expression("v +\n1"),
      expression("v +\\x0a1"),
  };
  std::set<std::string> lines;
  for (const Change& change : changes) {
    Problem problem = sample();
    change(problem);
    const std::string line = describe(validated(problem));
    EXPECT_EQ(line.find('\n'), std::string::npos);
    EXPECT_TRUE(lines.insert(line).second) << line;
  }
}

}  // namespace
}  // namespace kiln::conv
