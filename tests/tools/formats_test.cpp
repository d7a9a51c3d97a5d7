#include <gtest/gtest.h>

#include <algorithm>

#include "base/file.h"
#include "formats/npy.h"
#include "formats/table.h"
#include "kiln/error.h"
#include "verify/host_tensor.h"

namespace kiln::tools {
namespace {

using Refusals = std::vector<std::pair<std::string, std::string>>;

template <class Parse>
void expect_refusals(const Refusals& cases, Parse parse) {
  for (const auto& [content, expected] : cases) {
    try {
      parse(content, "file");
      ADD_FAILURE() << "accepted, but expected: " << expected;
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::kBadFormat);
      EXPECT_NE(std::string(error.what()).find(expected), std::string::npos)
          << error.what() << "\nlacks " << expected;
    }
  }
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  std::string result;
  for (std::size_t at = 0; (at = text.find(from)) != std::string::npos;
       text.erase(0, at + from.size())) {
    result.append(text, 0, at).append(to);
  }
  return result + text;
}

// NumPy wrote each of these from arange(24).reshape(2, 3, 4).
TEST(Npy, ReadsEveryVersionAndOrder) {
  for (const auto& [name, type] : {std::pair{"v1_f32", DataType::kF32},
                                   {"v2_f16_fortran", DataType::kF16},
                                   {"v3_f64_big_endian", DataType::kF64},
                                   {"v1_i16_big_endian_fortran", DataType::kI16}}) {
    const Array array = read_npy(std::string("tests/data/npy/") + name + ".npy");
    EXPECT_EQ(array.type, type);
    ASSERT_EQ(array.shape, (std::vector<std::int64_t>{2, 3, 4}));
    for (int i = 0; i < 24; ++i) EXPECT_EQ(value_at(array, i), i) << name;
  }
}

TEST(Npy, WritesWhatNumPyWrites) {
  const std::string content = read_file("tests/data/npy/v1_f32.npy", kMiB);
  EXPECT_EQ(format_npy(parse_npy(content, "file")), content);
}

TEST(Npy, RoundTripsScalarsVectorsAndEmptyArrays) {
  for (const Array& array : {Array{DataType::kU8, {}, "a"}, Array{DataType::kBF16, {2}, "abcd"},
                             Array{DataType::kF64, {3, 0}, ""}}) {
    const Array back = parse_npy(format_npy(array), "file");
    EXPECT_EQ(std::tie(back.type, back.shape, back.bytes),
              std::tie(array.type, array.shape, array.bytes));
  }
  EXPECT_THROW(format_npy({DataType::kF32, {2}, "abcd"}), Error);
}

TEST(Npy, SaysWhatIsWrongAndWhere) {
  const std::string good = format_npy({DataType::kF32, {2}, "12345678"});
  const auto with = [&](const std::string& from, const std::string& to) {
    std::string content = replaced(good, from, to);
    content[8] = static_cast<char>(content[8] + to.size() - from.size());
    return content;
  };
  expect_refusals({{"", "file: byte 0: not an .npy file"},
                   {"PK\3\4", ".npz archive"},
                   {good.substr(0, 40), "ends within its header"},
                   {good.substr(0, good.size() - 1), "needs 8 bytes, but 7 follow"},
                   {good + "x", "needs 8 bytes, but 9 follow"},
                   {with("Y\1", "Y\4"), "version 4"},
                   {with("Y\1", "Y\2"), "past the limit"},
                   {with("<f4", "<c8"), "element type 'c8'"},
                   {with("<f4", "|O"), "element type 'O'"},
                   {with("'<f4'", "[('a', '<f4')]"), "records"},
                   {with("(2,)", "(-2,)"), "expected a size"},
                   {with("(2,)", "(4611686018427387904, 8)"), "over 2^64"},
                   {with("shape", "shope"), "key 'shope'"},
                   {with("'fortran_order': False, ", ""), "no 'fortran_order'"}},
                  parse_npy);
}

const std::string kHeader =
    "suite,name,n,c,k,input,filter,stride,pad,dilation,groups,dtype,layout,passes\n";
const std::string kRow =
    "s,a,2,8,12,9x7,3,2x1,1x0:1x2,1,4,tf32,channels_last,fwd_bias_leaky_relu+wgrad\n";

std::string summary(const std::string& table) {
  std::string text;
  for (const Workload& row : parse_table(table, "file")) {
    text += row.suite + " " + row.name + " " + row.pass + ": " + describe(row.problem) + "\n";
  }
  return text;
}

TEST(Table, GivesAProblemForEachPass) {
  const std::string layer =
      " x=f32[2x8x9x7/504x1x56x8] w=f32[12x2x3x3/18x1x6x2] y=f32[2x12x5x7/420x1x84x12] "
      "stride=2x1 pad=1x0:1x2 dilation=1x1 groups=4";
  EXPECT_EQ(summary(kHeader + kRow), "s a fwd_bias_leaky_relu: fwd" + layer +
                                         " bias leaky_relu tf32\ns a wgrad: wgrad" + layer +
                                         " tf32\n");
}

TEST(Table, StatesAnyEpilogueAndPairs) {
  const std::vector<Workload> rows = parse_table(
      "n,c,k,input,filter,passes,expression,flip,k1,epilogue1\n"
      "1,8,16,9,3,dgrad_scale_residual_f32_dropnan_expression+wgrad_f32,\"fmaxf(v, 1)\",yes\n"
      "1,8,16,9x9,3,fwd_relu,,,24,bias_residual_gelu\n",
      "file");
  ASSERT_EQ(rows.size(), 3);
  EXPECT_EQ(rows[0].problem.epilogue,
            (conv::Epilogue{false, true, DataType::kF32, rows[0].problem.x,
                            conv::Activation::kExpression, false, "fmaxf(v, 1)"}));
  EXPECT_TRUE(rows[0].problem.window.flip);
  EXPECT_EQ(rows[1].problem.w.type, DataType::kF32);
  const conv::SecondConvolution& second = rows[2].problem.second.value();
  EXPECT_EQ(second.w.shape, (Dims{24, 16, 1, 1}));
  EXPECT_EQ(second.epilogue.residual, second.y);
  EXPECT_EQ(second.epilogue.activation, conv::Activation::kGelu);
}

const std::string kFusedHeader =
    "n,c,k,input,filter,pad,passes,padding_mode,upsample,prologue,prologue_expression,"
    "channel_norm,statistics,norm_groups\n";

TEST(Table, StatesWhatSurroundsTheConvolution) {
  const std::vector<Workload> rows =
      parse_table(kFusedHeader +
                      "2,8,16,9x7,3,1,fwd_silu_residual_after,Reflect,1x2,a_b_image_leaky_relu,,,"
                      "image_affine,4\n"
                      "2,8,16,9,3,1,dgrad,,,b_expression,x * b,layer_bias_silu_inplace,channel,\n",
                  "file");
  const conv::Problem& first = rows.at(0).problem;
  EXPECT_TRUE(first.epilogue.residual && first.epilogue.residual_after_activation);
  EXPECT_EQ(first.window.padding, conv::Padding::kReflect);
  EXPECT_EQ(first.y.shape, (Dims{2, 16, 9, 14}));
  EXPECT_EQ(first.prologue, (conv::Prologue{true, true, conv::Per::kImageAndChannel,
                                            conv::Activation::kLeakyRelu}));
  EXPECT_EQ(first.channel_norm, std::nullopt);
  EXPECT_EQ(first.statistics, (conv::Statistics{conv::Per::kImageAndChannel, 4, true}));
  const conv::Problem& second = rows.at(1).problem;
  EXPECT_EQ(second.prologue, (conv::Prologue{false, true, conv::Per::kChannel,
                                             conv::Activation::kExpression, "x * b"}));
  EXPECT_EQ(second.channel_norm,
            (conv::ChannelNorm{conv::Norm::kLayer, false, true, conv::Activation::kSilu, true}));
  EXPECT_EQ(second.statistics, conv::Statistics{});
}

TEST(Table, StatesTheBackwardPassOfANorm) {
  const auto row = [](const std::string& cells) {
    return "n,c,k,input,filter,passes,derivative,norm_groups,norm_backward\n2,8,16,9,3,dgrad," +
           cells;
  };
  const conv::Problem problem =
      parse_table(row("a_b_image_leaky_relu_affine_bias,4,image"), "file").at(0).problem;
  constexpr conv::Per kImage = conv::Per::kImageAndChannel;
  EXPECT_EQ(problem.derivative,
            (conv::Derivative{conv::Activation::kLeakyRelu, false, true, kImage, 4, true, true}));
  EXPECT_EQ(problem.norm_backward, conv::NormBackward{kImage});
  EXPECT_TRUE(
      read_table("tools/bench/workloads/gradients.csv").at(0).problem.derivative->from_result);
  expect_refusals({{row("a_relu"), "column 'derivative': expected a_b, result"},
                   {row("a_b_result_relu"), "but not both"},
                   {row("result"), "expected an activation beside"},
                   {row(",,yes"), "column 'norm_backward': expected channel or image"}},
                  parse_table);
}

const std::string k8BitHeader = "n,c,k,input,filter,passes,dtype,output_dtype,quantization\n";

TEST(Table, StatesThe8BitTypesAndScales) {
  using enum DataType;
  const std::vector<Workload> rows = parse_table(
      k8BitHeader +
          "2,8,16,9,3,fwd_bias_residual+dgrad_residual,e5m2,bf16,amax_source_channel_residual\n"
          "2,8,16,9,3,fwd,Float8_E4M3FN,INT8,filter_output\n"
          "2,8,16,9,3,fwd,int8,int32,\n"
          "2,8,16,9,3,fwd,bf16,BF16,\n",
      "file");
  std::vector<std::array<DataType, 3>> types;
  types.reserve(rows.size());
  for (const Workload& row : rows)
    types.push_back({row.problem.x.type, row.problem.w.type, row.problem.y.type});
  EXPECT_EQ(types, (decltype(types){{kE5M2, kE4M3, kBF16},
                                    {kBF16, kE4M3, kE5M2},
                                    {kE4M3, kE4M3, kI8},
                                    {kI8, kI8, kI32},
                                    {kBF16, kBF16, kBF16}}));
  EXPECT_EQ(rows.at(1).problem.quantization,
            (conv::Quantization{true, conv::FilterScale::kChannel, true, false, true}));
  EXPECT_EQ(rows.at(2).problem.quantization,
            (conv::Quantization{false, conv::FilterScale::kTensor, false, true, false}));

  const auto row = [](const std::string& cells) {
    return k8BitHeader + "1,8,8,9,3,fwd,i8,i8,\n2,8,16,9,3," + cells;
  };
  expect_refusals({{row("fwd,e4m3"), "file:3: a row of e4m3 needs an output_dtype"},
                   {row("fwd,fp8,f16"), "column 'dtype': expected f16, bf16, tf32, f32, f64, e4m3"},
                   {row("fwd,e4m3,e5m2"), "column 'output_dtype': expected f32, f16"},
                   {row("fwd,e4m3,i32"), "y.type is i32"},
                   {row("fwd,i8,i8,filter_channel"), "either filter or channel"},
                   {row("wgrad,i8,i8"), "needs the forward pass or the data gradient"},
                   {row("fwd,f16,f32"), "column 'output_dtype': 'f32' has no effect"},
                   {row("fwd,f16,,amax"), "column 'quantization': 'amax' has no effect"}},
                  parse_table);
}

TEST(Table, WithNo8BitRowTheirColumnsAreTheUsersOwn) {
  const std::string row = kRow.substr(0, kRow.size() - 1);
  EXPECT_EQ(summary(replaced(kHeader, "\n", ",quantization,output_dtype\n") + row + ",later,u8"),
            summary(kHeader + kRow));
}

TEST(Table, AColumnsNameMayBeWrittenAsWords) {
  const std::string row = "1,8,16,9,3,1,fwd,reflect,,,,rms,image,4";
  for (const char* gap : {" ", "-"}) {
    EXPECT_EQ(summary(replaced(kFusedHeader, "_", gap) + row), summary(kFusedHeader + row));
  }
}

TEST(Table, SaysWhatIsWrongWithAFusion) {
  const auto row = [](const std::string& cells) { return kFusedHeader + "1,8,16,9,3,1," + cells; };
  expect_refusals({{row("fwd,mirror"), "column 'padding_mode': expected zeros, reflect"},
                   {row("fwd_residual_after"), "expected an activation beside residual_after"},
                   {row("fwd,,0"), "window.upsample is 0"},
                   {row("fwd,,,scale"), "column 'prologue': expected a, b, image"},
                   {row("fwd,,,image_silu"), "expected a or b beside image"},
                   {row("fwd,,,relu,x"), "column 'prologue_expression': 'x' has no effect"},
                   {row("fwd,,,,,weight"), "column 'channel_norm': expected rms, layer or l2"},
                   {row("fwd,,,,,,yes"), "column 'statistics': expected channel, image"},
                   {row("fwd,,,,,,,4"), "column 'norm_groups': '4' has no effect"},
                   {row("fwd,,,,,,image,3"), "must be 0 or divide the 16 output channels"},
                   {row("fwd+wgrad,,,,,,image"), "statistics is set, but wgrad takes none"}},
                  parse_table);
}

TEST(Table, ReadsItAsPeopleSaveIt) {
  const std::string plain = kHeader + kRow;
  std::string capitals = kHeader;
  std::ranges::transform(capitals, capitals.begin(), [](char c) { return std::toupper(c); });
  std::string utf16 = "\xff\xfe";
  for (const char c : replaced(plain, ",", "\t")) utf16 += {c, '\0'};
  const std::string quoted = "\"" + replaced(replaced(plain, ",", "\",\""), "\n", "\"\n\"");
  const std::string titled =
      "Layers of \"our model, 2 of 3\n\n" + kHeader + ",,,\n# a remark\n" + kRow + "\n\n";
  for (const std::string& variant :
       {"\xef\xbb\xbf" + replaced(plain, "\n", "\r\n"), replaced(plain, ",", ";"),
        replaced(plain, ",", " , "), utf16, capitals + kRow, quoted.substr(0, quoted.size() - 1),
        titled, replaced(plain, "\n", ",,\n"), plain.substr(0, plain.size() - 1), plain + kHeader,
        kHeader + replaced(replaced(kRow, ",12,", ",12.0,"), "9x7", "9 \xc3\x97 7"),
        replaced(replaced(plain, "suite,name,n,c", "c,n,name,suite"), "s,a,2,8", "8,2,a,s")}) {
    EXPECT_EQ(summary(variant), summary(plain)) << variant;
  }
}

TEST(Table, SaysWhatIsWrongAndWhere) {
  const auto with = [](std::string_view from, std::string_view to) {
    return replaced(kHeader + kRow, from, to);
  };
  expect_refusals(
      {{"", "file:1: found no header"},
       {kHeader, "no rows"},
       {kRow + kHeader + kRow, "file:1: a row is above the header"},
       {"n,c,k,input,filter,pad,\n1,1,1,9,7x1,3,0", "has 7 cells, but the header has 6"},
       {with("stride", "strides"), "file:1: unknown column 'strides' (did you mean 'stride'?)"},
       {with("dilation", "pad"), "column 'pad' appears twice"},
       {"n,c,k,input\n1,1,1,1", "column 'filter' is missing"},
       {with(",12,", ",1.200,"), "file:2: column 'k': expected a whole number"},
       {with(",12,", ",1,200,"), "has 15 cells, but the header has 14"},
       {kHeader + kRow.substr(0, 18), "file:2: the row has 8 cells"},
       {with(",12,", ",,"), "column 'k'"},
       {with(",3,", ",3x3x3,"), "column 'input': '9x7' has 2 axes"},
       {with(",3,", ",30,"), "file:2: invalid convolution: w.shape"},
       {with(",4,", ",3,"), "8 channels don't divide into 3 groups"},
       {with("tf32", "u8"), "column 'dtype'"},
       {with("wgrad", "grad"), "column 'passes'"},
       {with("leaky_relu", "relu_tanh"), "but got 'tanh'"},
       {with("s,a", "s,\"a"), "file:2: a quoted cell has no closing quote"}},
      parse_table);
}

TEST(Table, ReadsAShortTableAsPandasSavesIt) {
  EXPECT_EQ(summary(",n,c,k,input,filter,flip,Comment\n0,1,2.0,2,8,3,1.0,slow\n"),
            summary("n,c,k,input,filter,flip\n1,2,2,8,3,1\n"));
}

TEST(Table, RemarksAreNeverRowsOrHeaders) {
  const std::string plain = kHeader + kRow;
  const auto indented = [](const std::string& text) { return "," + replaced(text, "\n", "\n,"); };
  const std::vector<std::string> variants = {plain + "#" + kRow,
                                             plain + "  # " + kRow,
                                             plain + "# the end",
                                             kHeader + "# stage 1, batch 2\n" + kRow,
                                             kHeader + "# an odd quote, \"here\n" + kRow,
                                             kHeader + "\"# stage 1, batch 2\",,,\n" + kRow,
                                             "# columns: n, c, k, input, filter\n" + plain,
                                             "#" + kHeader + plain,
                                             "# " + plain,
                                             indented(plain + "#" + kRow),
                                             "#," + kHeader + "1," + kRow,
                                             "notes," + kHeader + "#N/A," + kRow};
  for (const std::string& variant : variants) {
    EXPECT_EQ(summary(variant), summary(plain)) << variant;
  }
  EXPECT_EQ(parse_table(kHeader + replaced(kRow, "s,a", ",#1"), "file").at(0).name, "#1");
  expect_refusals({{kHeader + "#" + kRow, "no rows"},
                   {kHeader + "# one\n" + replaced(kRow, ",12,", ",,"), "file:3: column 'k'"}},
                  parse_table);
}

TEST(Table, ACommaPartsAxesUnlessItIsPartOfANumber) {
  const auto table = [](const std::string& c, const std::string& input, const std::string& pad) {
    return "n,c,k,input,filter,pad\n1,\"" + c + "\",2,\"" + input + "\",7x1,\"" + pad + "\"\n";
  };
  const auto semicolons = [](const std::string& row) { return "n;c;k;input;filter;pad\n" + row; };
  for (const char* pad : {"3,0", "3, 0", "(3, 0)", "[3,0]", "3,0:3,0"}) {
    EXPECT_EQ(summary(table("2", "17,17", pad)), summary(table("2", "17x17", "3x0"))) << pad;
  }
  for (const std::string& variant :
       {table("2,0", "17,0", "3,0"), table("2", "17", "3,00"), table("2", "(17,)", "3.0"),
        semicolons("1,0;2,0;2,0;17,0;7x1;3,0")}) {
    EXPECT_EQ(summary(variant), summary(table("2", "17x17", "3x3"))) << variant;
  }
  expect_refusals({{semicolons("1;2;2;17;7x1;3,0"), "column 'pad': '3,0' could be one size or two"},
                   {table("2", "44,100", "0"), "column 'input': '44,100' could be one size"},
                   {table("2", "8x1,024", "0"), "column 'input': expected whole numbers"}},
                  parse_table);
}

TEST(Table, RefusesWhatItWouldHaveToIgnore) {
  const auto with = [](const std::string& columns, const std::string& cells,
                       const std::string& passes = "fwd") {
    return replaced(kHeader, "\n", "," + columns + "\n") + "s,a,1,2,2,8,3,1,1,1,1,f16,nhwc," +
           passes + "," + cells;
  };
  Refusals cases = {
      {with("expression", "v*v", "fwd_bias"), "file:2: column 'expression': 'v*v' has no effect"},
      {with("k1,expression1", "4,v*v"), "column 'expression1': 'v*v' has no effect"},
      {with("k1,epilogue1", "4,f32"), "column 'epilogue1': f32 has no effect"},
      {with("notes", "", "fwd_f32"), "column 'passes': f32 has no effect"},
      {with("notes", "", "wgrad_dropnan"), "dropnan has no effect on wgrad"}};
  for (const std::string column : {"filter1", "stride1", "pad1", "dilation1", "groups1", "flip1",
                                   "epilogue1", "expression1"}) {
    cases.emplace_back(with("k1," + column, ",1"), "column '" + column + "': '1' has no effect");
  }
  for (const std::string column :
       {"activation", "bias", "k_1", "flipped", "filtre1", "expresion"}) {
    cases.emplace_back(with(column, "1"), "unknown column '" + column + "'");
  }
  expect_refusals(cases, parse_table);
  EXPECT_EQ(summary(with("note,flops,id,sample", "a,1,2,3")), summary(with("k1,filter1", ",")));
}

TEST(Table, TheShippedTablesLoad) {
  EXPECT_EQ(read_table("tools/bench/workloads/conv.csv").size(), 178);
  EXPECT_EQ(read_table("tools/bench/workloads/awkward.csv").size(), 46);
  EXPECT_EQ(read_table("tools/bench/workloads/pairs.csv").size(), 5);
  EXPECT_EQ(read_table("tools/bench/workloads/fused.csv").size(), 39);
  EXPECT_EQ(read_table("tools/bench/workloads/quantized.csv").size(), 64);
}

}  // namespace
}  // namespace kiln::tools
