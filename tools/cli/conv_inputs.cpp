#include "cli/conv_inputs.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/text.h"
#include "cli/selection.h"
#include "cli/value_range.h"
#include "formats/notation.h"

namespace kiln::cli {
namespace {

using conv::Layout;
using conv::Pass;
using conv::Tensor;

Dims sizes(const std::string& option, std::string_view text) {
  return parse_option(option, text, tools::parse_sizes);
}

// Moves the channel axis from the back to second place, or the other way.
Dims move_channels(const Dims& dims, Layout layout, bool to_back) {
  if (layout == Layout::kChannelsFirst || dims.size() < 3) return dims;
  std::vector<std::int64_t> values(dims.begin(), dims.end());
  std::rotate(values.begin() + 1, to_back ? values.begin() + 2 : values.end() - 1, values.end());
  Dims moved;
  for (const std::int64_t value : values) moved.push_back(value);
  return moved;
}

// The same memory, indexed as its array is.
Tensor as_array(const Tensor& tensor, Layout layout) {
  return Tensor::packed(tensor.type, move_channels(tensor.shape, layout, true),
                        Layout::kChannelsFirst);
}

// Which of a problem's three types an operand has.
enum class OperandKind : std::uint8_t { kData, kVector, kCoefficient };

OperandKind kind_of(OperandId id) {
  switch (id) {
    case conv::kX:
    case conv::kW:
    case conv::kDy:
    case conv::kW1:
    case conv::kZ:
    case conv::kZ1:
    case conv::kRaw:
    case conv::kActivated:
    case conv::kSourceRaw: return OperandKind::kData;
    case conv::kBias:
    case conv::kScale:
    case conv::kBias1:
    case conv::kScale1:
    case conv::kChannelNormWeight:
    case conv::kChannelNormBias:
    case conv::kNormWeight:
    case conv::kNormBias: return OperandKind::kVector;
    default: return OperandKind::kCoefficient;
  }
}

std::vector<std::int64_t> squeezed(const auto& shape) {
  std::vector<std::int64_t> axes(shape.begin(), shape.end());
  std::erase(axes, 1);
  return axes;
}

// Turns the options into a call and its data.
class Loader {
 public:
  explicit Loader(const ConvInputs& given)
      : given_(given), layout_(parse_option("--layout", given.layout, tools::parse_layout)) {
    const std::optional<Pass> pass = conv::parse_pass(given.pass);
    if (!pass)
      throw UsageError("--pass must be fwd, dgrad, wgrad or bgrad, not " + quote(given.pass));
    pass_ = *pass;
    fill_ = tools::parse_fill(given.fill);
    if (!fill_ && !given.fill.empty()) {
      throw UsageError(
          "--fill must be integers, gaussian, identity, sequential, zeros or ones, not " +
          quote(given.fill));
    }
    if (pass_ == Pass::kForward && !given.grad_output.empty()) {
      throw UsageError("--grad-output needs --pass dgrad, wgrad or bgrad");
    }
    if (!given.expression.empty() && !given.first.activation.empty()) {
      throw UsageError("--expression takes the place of --activation; give only one");
    }
    if (!std::isfinite(given.alpha) || !std::isfinite(given.beta.value_or(0))) {
      throw UsageError("--alpha and --beta must be finite");
    }
    pair_ = given.is_pair();
    if (!pair_ && given.second != ConvInputs::Layer{}) {
      throw UsageError("the options of a second convolution need --weight1 or --weight1-shape");
    }
    for (const OperandFile& file : given.inputs()) {
      Source& source = sources_[file.id];
      if (!source.path.empty()) continue;  // two options name a norm's weight
      source = {file.option, file.path, scale_as_number(file)};
      if (!source.array && !file.path.empty() && file.path != ConvInputs::kFill)
        source.array = tools::read_npy(file.path);
    }
    precision_ = given.dtype.empty()
                     ? tools::Precision{widest(OperandKind::kData).value_or(DataType::kF16)}
                     : parse_option("--dtype", given.dtype, tools::parse_precision);
    types_ = tools::types_of(pass_, precision_.type, given.scales.output_type(precision_.type));
  }

  [[nodiscard]] tools::HostData load() const {
    tools::Call call{conv::validated(problem())};
    const auto takes = [](const conv::Epilogue& epilogue) {
      return has_coefficient(epilogue.activation, epilogue.expression);
    };
    const auto& second = call.problem.second;
    if (given_.coefficient && !takes(call.problem.epilogue) &&
        !(second && takes(second->epilogue))) {
      throw UsageError(
          "--coefficient needs clipped_relu, leaky_relu, elu or an --expression of it");
    }
    call.scalars.coefficient = call.second.coefficient = given_.coefficient;
    given_.fusions.add_to(call.scalars, call.problem);
    given_.gradients.add_to(call.scalars, call.problem);
    conv::Scalars& last = pair_ ? call.second : call.scalars;
    last.alpha = given_.alpha;
    last.beta = given_.beta;

    tools::HostData data{call};
    if (fill_) data = tools::HostData::generate(call, *fill_, given_.seed);
    for (const auto& [id, name, tensor] : inputs_of(call)) {
      const Source& source = sources_.at(id);
      if (!source.array) {
        if (fill_) continue;
        throw UsageError(
            fmt::format("{} needs a file for {}, or --fill", given_.pass, source.option));
      }
      const Tensor expected = as_array(tensor, layout_);
      if (!fits(*source.array, expected.shape)) {
        throw Error(ErrorCode::kInvalidArgument,
                    fmt::format("{} has shape ({}), but {} must have shape ({})", source.path,
                                fmt::join(source.array->shape, ", "), source.option,
                                fmt::join(expected.shape, ", ")));
      }
      const tools::HostTensor rounded(expected, *source.array);
      check_input_range(*source.array, rounded, source.path);
      tools::HostTensor converted(tensor);
      std::memcpy(converted.data(), rounded.data(), converted.bytes());
      data.inputs.insert_or_assign(id, std::move(converted));
      data.small_integers = false;
      if (kind_of(id) == OperandKind::kData) data.call = call;  // without the scales of a fill
    }
    return data;
  }

 private:
  struct Source {
    std::string option;
    std::string path;
    std::optional<tools::Array> array;
  };

  // Vectors may have axes of size 1 around them, as they have for broadcasting.
  static bool fits(const tools::Array& array, const Dims& shape) {
    return shape.size() > 2 ? std::ranges::equal(array.shape, shape)
                            : squeezed(array.shape) == squeezed(shape);
  }

  // For each image if one of these files holds more than a value for each channel of `tensor`.
  [[nodiscard]] conv::Per per_of(std::initializer_list<OperandId> ids, const Tensor& tensor) const {
    const auto is_longer = [&](OperandId id) {
      const std::optional<tools::Array>& array = sources_.at(id).array;
      return array && tensor.shape.size() > 1 && std::ssize(*array) > tensor.shape[1];
    };
    return std::ranges::any_of(ids, is_longer) ? conv::Per::kImageAndChannel : conv::Per::kChannel;
  }

  // A type that loses nothing of the arrays of one kind.
  [[nodiscard]] std::optional<DataType> widest(OperandKind kind) const {
    std::optional<DataType> result;
    for (const auto& [id, source] : sources_) {
      if (!source.array || kind_of(id) != kind) continue;
      DataType type = source.array->type;
      if (type < DataType::kF16) type = size_of(type) > 2 ? DataType::kF64 : DataType::kF32;
      result = !result || *result == type ? type : std::max({*result, type, DataType::kF32});
    }
    return result;
  }

  // From the option, or else from the file. Empty if there is neither.
  [[nodiscard]] Dims shape(OperandId id, const std::string& text) const {
    const Source& source = sources_.at(id);
    Dims dims;
    if (!text.empty()) {
      dims = sizes(source.option + "-shape", text);
    } else if (source.array) {
      const std::vector<std::int64_t>& axes = source.array->shape;
      if (axes.size() < 3 || axes.size() > Dims::kMaxRank) {
        throw Error(ErrorCode::kInvalidArgument,
                    fmt::format("{} has shape ({}), but {} needs 3 to 5 axes", source.path,
                                fmt::join(axes, ", "), source.option));
      }
      for (const std::int64_t size : axes) dims.push_back(size);
    }
    return move_channels(dims, layout_, false);
  }

  [[nodiscard]] Tensor tensor(DataType type, const Dims& shape) const {
    return Tensor::packed(type, shape, layout_);
  }

  [[nodiscard]] Tensor required(OperandId id, const Dims& shape) const {
    if (!shape.empty()) return tensor(id == conv::kX ? types_.x : types_.w, shape);
    throw UsageError(
        fmt::format("{0} needs {1} or {1}-shape", given_.pass, sources_.at(id).option));
  }

  [[nodiscard]] conv::Window window(const ConvInputs::Layer& layer,
                                    const std::string& suffix) const {
    conv::Window result{.stride = sizes("--stride" + suffix, layer.stride),
                        .dilation = sizes("--dilation" + suffix, layer.dilation),
                        .groups = layer.groups,
                        .flip = given_.flip,
                        .padding = parse_option("--padding-mode" + suffix, layer.padding_mode,
                                                tools::parse_padding_mode),
                        .upsample = sizes("--upsample" + suffix, layer.upsample)};
    parse_option("--pad" + suffix, layer.pad,
                 [&](auto text) { tools::parse_padding(text, result); });
    return result;
  }

  [[nodiscard]] conv::Epilogue epilogue(const ConvInputs::Layer& layer, const Tensor& output,
                                        bool last) const {
    conv::Epilogue result{.bias = !layer.bias.empty(), .scale = !layer.scale.empty()};
    if ((given_.dtype.empty() || size_of(precision_.type) == 1) && size_of(output.type) == 2 &&
        widest(OperandKind::kVector).value_or(output.type) != output.type) {
      result.vector_type = DataType::kF32;
    }
    if (last && !given_.residual.empty()) result.residual = output;
    // The second convolution follows the first, unless it has an activation of its own.
    const std::string& name = layer.activation.empty() ? given_.first.activation : layer.activation;
    if (name.empty() && !given_.expression.empty()) {
      result.activation = conv::Activation::kExpression;
      result.expression = given_.expression;
    } else {
      result.activation = activation_named("--activation", name);
    }
    result.residual_after_activation = last && given_.residual_after_activation;
    if (result.residual_after_activation && result.activation == conv::Activation::kIdentity) {
      throw UsageError("--residual-after-activation needs --activation or --expression");
    }
    return result;
  }

  [[nodiscard]] conv::Problem problem() const {
    conv::Problem result{
        .pass = pass_, .window = window(given_.first, ""), .math = precision_.math};
    const Dims dy = shape(conv::kDy, "");
    Dims x = shape(conv::kX, given_.input_shape);
    const bool transposed = pass_ == Pass::kBackwardData && x.empty() && !dy.empty();
    if (!transposed && !given_.output_padding.empty()) {
      throw UsageError("--output-padding is for dgrad on --grad-output, with no --input-shape");
    }
    if (pass_ == Pass::kBackwardBias && x.empty()) {
      if (dy.empty()) throw UsageError("bgrad needs --grad-output");
      if (given_.first != ConvInputs::Layer{} || given_.flip) {
        throw UsageError("bgrad sums --grad-output, and takes no filter, window or epilogue");
      }
      result.y = tensor(types_.y, dy);
    } else {
      result.w = required(conv::kW, shape(conv::kW, given_.first.weight_shape));
      if (transposed) {
        const std::string& extra = given_.output_padding;
        x = conv::transposed_shape(dy, result.w.shape, result.window,
                                   extra.empty() ? Dims{} : sizes("--output-padding", extra));
      }
      result.x = required(conv::kX, x);
      result.y = tensor(types_.y, conv::output_shape(x, result.w.shape, result.window));
    }
    result.epilogue =
        epilogue(given_.first, pass_ == Pass::kBackwardData ? result.x : result.y, !pair_);
    if (pair_) {
      const Tensor w = required(conv::kW1, shape(conv::kW1, given_.second.weight_shape));
      const conv::Window second = window(given_.second, "1");
      const Tensor y = tensor(types_.y, conv::output_shape(result.y.shape, w.shape, second));
      result.second = {w, y, second, epilogue(given_.second, y, true)};
    }
    const bool reads_x = pass_ == Pass::kForward || pass_ == Pass::kBackwardFilter;
    given_.fusions.add_to(
        result, per_of({conv::kPrologueA, conv::kPrologueB}, reads_x ? result.x : result.y));
    given_.gradients.add_to(result,
                            per_of({conv::kRawA, conv::kMean}, reads_x ? result.y : result.x));
    const std::optional<tools::Array>& filter_scale = sources_.at(conv::kFilterScale).array;
    result.quantization = given_.scales.quantization(filter_scale && filter_scale->size() == 1);
    return result;
  }

  const ConvInputs& given_;
  Layout layout_;
  Pass pass_ = Pass::kForward;
  bool pair_ = false;
  std::optional<tools::Fill> fill_;
  tools::Precision precision_;
  tools::Types types_;
  std::map<OperandId, Source> sources_;
};

}  // namespace

tools::HostData ConvInputs::load() const { return Loader(*this).load(); }

tools::Array ConvInputs::to_array(const tools::HostTensor& output) const {
  tools::HostTensor view(as_array(output.layout(), tools::parse_layout(layout)));
  std::memcpy(view.data(), output.data(), output.bytes());
  return view.to_array();
}

}  // namespace kiln::cli
