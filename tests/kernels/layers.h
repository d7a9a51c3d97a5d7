#pragma once

#include <string>

#include "kiln/conv.h"
#include "kiln/error.h"

namespace kiln::conv::testing {

// A convolution in few words. The default is a 3x3 layer of a ResNet.
struct Layer {
  Pass pass = Pass::kForward;
  DataType type = DataType::kF16;
  Dims x{8, 128, 28, 20};
  Dims w{256, 128, 3, 3};
  Window window{.pad_low = {1}};
  Layout layout = Layout::kChannelsLast;
  Epilogue epilogue;
  MathMode math = MathMode::kStrict;
  std::int64_t second_channels = 0;  // of a 1x1 convolution that follows
  std::optional<Prologue> prologue;
  std::optional<ChannelNorm> channel_norm;
  std::optional<Statistics> statistics;
  std::optional<Derivative> derivative;

  operator Problem() const {
    Problem problem{.pass = pass,
                    .x = Tensor::packed(type, x, layout),
                    .w = Tensor::packed(type, w, layout),
                    .y = Tensor::packed(type, output_shape(x, w, window), layout),
                    .window = window,
                    .epilogue = epilogue,
                    .math = math,
                    .prologue = prologue,
                    .channel_norm = channel_norm,
                    .statistics = statistics,
                    .derivative = derivative};
    if (second_channels == 0) return problem;
    Dims w1 = Dims::filled(w.size(), 1), y1 = problem.y.shape;
    w1[0] = y1[1] = second_channels;
    w1[1] = w[0];
    problem.second = {.w = Tensor::packed(type, w1, layout),
                      .y = Tensor::packed(type, y1, layout),
                      .epilogue = epilogue};
    return problem;
  }
};

// With a square filter and the padding that keeps the image's size at stride 1.
inline Layer depthwise_layer(Pass pass, Layout layout, const Dims& x, std::int64_t taps,
                             std::int64_t stride = 1) {
  Dims w = Dims::filled(x.size(), taps);
  w[0] = x[1];
  w[1] = 1;
  return {.pass = pass,
          .type = DataType::kBF16,
          .x = x,
          .w = w,
          .window = {.stride = {stride}, .pad_low = {taps / 2}, .groups = x[1]},
          .layout = layout};
}

// With `width` channels in each group.
inline Layer audio_layer(Pass pass, std::int64_t width, std::int64_t taps, std::int64_t dilation) {
  return {.pass = pass,
          .x = {16, 384, 3001},
          .w = {384, width, taps},
          .window = {.dilation = {dilation}, .groups = 384 / width},
          .layout = Layout::kChannelsFirst};
}

inline PlanOptions on(std::string_view device, std::string algorithm = {}) {
  return {.algorithm = std::move(algorithm), .device = DeviceInfo::named(device)};
}

template <class Call>
std::string error_of(Call call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace kiln::conv::testing
