#include <cmath>
#include <cstring>

#include "tools/cli.h"

// `kiln conv`: its results, its files and its refusals.
namespace kiln::tools {
namespace {

TEST_F(Cli, ConvRunsEveryPass) {
  save("x.npy", {1, 1, 5}, {1, 2, 3, 4, 5});
  save("w.npy", {1, 1, 2}, {1, 10});
  save("b.npy", {1}, {-30});
  save("dy.npy", {1, 1, 2}, {1, 2});
  EXPECT_EQ(
      conv("--input x.npy --weight w.npy --bias b.npy --activation relu --stride 2 --pad 1:2"),
      std::pair(Shape{1, 1, 4}, Values{0, 2, 24, 0}));
  EXPECT_EQ(
      conv("--input x.npy --weight w.npy --stride 3 --residual dy.npy --alpha 2 --beta -1").second,
      (Values{41, 106}));
  EXPECT_EQ(conv("--input x.npy --weight w.npy --stride 3 --residual dy.npy --activation "
                 "clipped_relu --residual-after-activation")
                .second,
            (Values{7, 8}));
  for (const std::string size : {"--output-padding 1", "--input-shape 1x1x6"}) {
    EXPECT_EQ(conv("--pass dgrad --grad-output dy.npy --weight w.npy --stride 3 " + size).second,
              (Values{1, 10, 0, 2, 20, 0}));
  }
  EXPECT_EQ(conv("--pass wgrad --input x.npy --grad-output dy.npy --weight-shape 1,1,2 --stride 3")
                .second,
            (Values{9, 12}));
  EXPECT_EQ(conv("--pass bgrad --grad-output dy.npy"), std::pair(Shape{1}, Values{3}));
  EXPECT_EQ(conv("--input x.npy --weight w.npy --weight1 dy.npy --bias1 b.npy").second,
            (Values{55, 88, 121}));
}

TEST_F(Cli, ConvAppliesThePrologueThenUpsamplesThenPads) {
  save("x.npy", {2, 1, 2}, {1, 2, 3, -4});
  save("w.npy", {1, 1, 1}, {1});
  save("a.npy", {2, 1, 1}, {10, 2});
  save("b.npy", {2, 1}, {1, 0});
  const std::string layer = "--input x.npy --weight w.npy ";
  EXPECT_EQ(conv(layer + "--prologue-a a.npy --prologue-b b.npy --prologue-activation leaky_relu "
                         "--prologue-coefficient 0.5 --pad 1:0")
                .second,
            (Values{0, 11, 21, 0, 6, -4}));
  EXPECT_EQ(conv(layer + "--prologue-b w.npy --upsample 2 --pad 2:0 --padding-mode reflect").second,
            (Values{3, 2, 2, 2, 3, 3, -3, 4, 4, 4, -3, -3}));
}

TEST_F(Cli, ConvSavesTheChannelNormAndTheStatistics) {
  save("x.npy", {1, 2, 2}, {3, -4, 7, 0});  // channels-last, as are the results
  save("w.npy", {2, 1, 2}, {1, 0, 0, 1});
  save("g.npy", {2}, {10, 20});
  save("h.npy", {2}, {1, 2});
  const std::string layer = "--input x.npy --weight w.npy --layout channels_last --epsilon 0 ";
  const std::string norm = "--channel-norm l2 --channel-norm-weight g.npy ";
  EXPECT_EQ(
      conv(layer + norm +
           "--normalized n.npy --statistics image --mean m.npy --variance v.npy "
           "--norm-groups 2 --norm-weight g.npy --norm-bias h.npy --next-a a.npy --next-b b.npy")
          .second,
      (Values{3, -4, 7, 0}));
  EXPECT_EQ(take("n.npy"), std::pair(Shape{1, 2, 2}, Values{6, -16, 10, 0}));
  EXPECT_EQ(take("m.npy"), std::pair(Shape{1, 2}, Values{5, -2}));
  EXPECT_EQ(take("v.npy").second, (Values{4, 4}));
  EXPECT_EQ(take("a.npy").second, (Values{5, 10}));
  EXPECT_EQ(take("b.npy").second, (Values{-24, 22}));
  EXPECT_EQ(conv(layer + norm + "--channel-norm-activation relu --channel-norm-in-place").second,
            (Values{6, 0, 10, 0}));
}

TEST_F(Cli, ConvTakesTheResultBackThroughAnActivationAndANorm) {
  save("dy.npy", {1, 1, 4}, {1, 2, 3, 4});
  save("w.npy", {1, 1, 1}, {2});
  save("raw.npy", {1, 1, 4}, {-1, 3, 3, -1});  // with mean 1 and variance 4
  save("one.npy", {1}, {1});
  save("four.npy", {1}, {4});
  save("a.npy", {1}, {-0.5});
  const std::string layer = "--pass dgrad --grad-output dy.npy --weight w.npy ";
  EXPECT_EQ(conv(layer + "--derivative relu --activated raw.npy --bias-gradient db.npy").second,
            (Values{0, 4, 6, 0}));
  EXPECT_EQ(take("db.npy").second, Values{10});
  EXPECT_EQ(conv(layer + "--derivative leaky_relu --derivative-coefficient 0.25 --raw raw.npy "
                         "--raw-a a.npy --raw-b one.npy")
                .second,
            (Values{2, 1, 1.5, 8}));

  // The norm's result is (-4, 4, 4, -4), so the gradient at its input is 2 * (g - 2.5 - 2.5 *
  // sign).
  EXPECT_EQ(conv(layer + "--derivative relu --raw raw.npy --raw-norm-groups 1 --raw-mean one.npy "
                         "--raw-variance four.npy --raw-norm-weight four.npy --epsilon 0 "
                         "--norm-weight-gradient dg.npy --norm-bias-gradient dh.npy --next-p p.npy "
                         "--next-q q.npy --next-r r.npy")
                .second,
            (Values{0, 4, 6, 0}));
  EXPECT_EQ(take("dg.npy").second, Values{10});
  EXPECT_EQ(take("dh.npy").second, Values{10});
  save("g.npy", {1, 1, 4}, {0, 4, 6, 0});
  EXPECT_EQ(conv("--pass dgrad --grad-output g.npy --weight w.npy --norm-backward channel "
                 "--source-raw raw.npy --source-mean one.npy --source-p p.npy --source-q q.npy "
                 "--source-r r.npy --raw-gradient before.npy")
                .second,
            (Values{0, -4, 4, 0}));
  EXPECT_EQ(take("before.npy").second, (Values{0, -2, 2, 0}));
}

TEST_F(Cli, ConvScalesRoundsAndSaturates8BitResults) {
  save("x.npy", {1, 1, 3}, {1, -3, 96});
  save("w.npy", {2, 1, 1}, {5, -112});
  save("each.npy", {2}, {1, 0.5});
  save("z.npy", {1, 2, 3}, {1, 1, 1, 2, 2, 2});
  const std::string i8 = "--input x.npy --weight w.npy --dtype i8 ";
  EXPECT_EQ(conv(i8 + "--output-dtype i32").second, (Values{5, -15, 480, -112, 336, -10752}));
  EXPECT_EQ(
      conv(i8 + "--output-dtype i8 --filter-scale each.npy --output-scale 2 --amax m.npy").second,
      (Values{2, -8, 127, -28, 84, -128}));
  EXPECT_EQ(take("m.npy").second, Values{5376});
  EXPECT_EQ(
      conv(i8 + "--source-scale 0.25 --filter-scale 2 --residual z.npy --residual-scale 8").second,
      (Values{10.5, 0.5, 248, -40, 184, -5360}));
  EXPECT_EQ(conv("--input x.npy --weight w.npy --dtype e5m2 --output-dtype e4m3").second,
            (Values{5, -15, 448, -112, 320, -448}));
  EXPECT_EQ(conv("--pass dgrad --grad-output z.npy --weight w.npy --dtype e4m3 --output-dtype f16")
                .second,
            (Values{-219, -219, -219}));
  // A fill's own scales would suit only its own data.
  EXPECT_EQ(conv(i8 + "--fill gaussian"), conv(i8));
}

TEST_F(Cli, ConvRefusesWhatAn8BitTypeCannotHold) {
  save("one.npy", {1, 1, 1}, {1});
  const auto with = [&](float value, const std::string& options) {
    save("x.npy", {1, 1, 2}, {1, value});
    return kiln("conv --device cpu -o y.npy --input x.npy --weight one.npy --dtype " + options);
  };
  for (const float value : {128.0F, -129.0F, 0.5F, NAN})
    EXPECT_TRUE(with(value, "i8").is(1, "at [0, 0, 1], but i8 holds whole numbers")) << value;
  EXPECT_TRUE(with(-480, "e4m3").is(1, "e4m3 holds magnitudes up to 448"));
  EXPECT_TRUE(with(HUGE_VALF, "e4m3").is(1, "up to 448"));
  EXPECT_TRUE(with(60000, "e5m2").is(1, "up to 57344"));
  EXPECT_TRUE(with(448, "e4m3 --output-dtype f16 --alpha 200").is(1, "a larger --output-scale"));
  EXPECT_FALSE(fs::exists(folder / "y.npy"));
  EXPECT_TRUE(with(-128, "i8").is(0));
}

TEST_F(Cli, ConvKeepsChannelsLastAndRoundsToTheType) {
  save("x.npy", {1, 3, 2}, {1, 2, 3, 4, 5, 257});
  save("w.npy", {2, 1, 2}, {1, 0, 0, 1});
  EXPECT_EQ(conv("--input x.npy --weight w.npy --layout channels_last --dtype bf16"),
            std::pair(Shape{1, 3, 2}, Values{1, 2, 3, 4, 5, 256}));
  EXPECT_EQ(conv("--input-shape 1x4x3 --weight-shape 1x4x3 --bias fill --fill ones").second,
            Values{13});
}

TEST_F(Cli, ConvRefusesBadInputAndWritesNothing) {
  save("x.npy", {1, 1, 3}, {1, 2, 3});
  save("flat.npy", {3}, {1, 2, 3});
  const std::string both = "conv --output y.npy --input x.npy --weight x.npy ";
  EXPECT_TRUE(kiln(both).is(1, "--device cpu"));
  EXPECT_TRUE(kiln(both + "--device cpu --bias flat.npy")
                  .is(1, "flat.npy has shape (3), but --bias must have shape (1)"));
  EXPECT_TRUE(kiln(both + "--device cpu --dilation 2").is(1, "padded input has only 3"));
  EXPECT_TRUE(kiln(both + "--pad one").is(2, "--pad"));
  EXPECT_TRUE(kiln(both + "--activation swish").is(2, "'swish'"));
  EXPECT_TRUE(kiln(both + "--bias1 flat.npy").is(2, "--weight1"));
  EXPECT_TRUE(kiln(both + "--pass dgrad").is(2, "--grad-output"));
  EXPECT_TRUE(kiln("conv -o y.npy --input flat.npy --weight x.npy").is(1, "3 to 5 axes"));
  EXPECT_FALSE(fs::exists(folder / "y.npy"));
}

TEST_F(Cli, AMismatchIsReportedAndSaved) {
  EXPECT_TRUE(
      kiln("conv --input-shape 1x3x8 --weight-shape 5x3x3 --fill integers --verify -o y.npy",
           fake + " KILN_DUMP_DIR=dumps")
          .is(1, "30 of 30 checked outputs are wrong: [0, 0, 0] is"));
  const fs::path saved = *fs::directory_iterator(folder / "dumps");
  for (const char* name : {"problem.txt", "x.npy", "w.npy", "actual.npy", "expected.npy"}) {
    EXPECT_TRUE(fs::exists(saved / name)) << name;
  }
  EXPECT_EQ(fs::status(saved).permissions(), fs::perms::owner_all);
  EXPECT_FALSE(fs::exists(folder / "y.npy"));
}

TEST_F(Cli, AnOptionThatCannotApplyIsRefused) {
  save("x.npy", {1, 1, 3}, {1, 2, 3});
  const std::string cpu = "conv --device cpu -o y.npy ";
  const std::string both = cpu + "--input x.npy --weight x.npy ";
  for (const auto& [arguments, words] : std::vector<std::pair<std::string, std::string>>{
           {both + "--verify", "nothing to verify"},
           {both + "--target h100 --verify", "nothing to verify"},
           {both + "--time", "launches no kernel"},
           {both + "--tune", "launches no kernel"},
           {both + "--algorithm fft", "--target"},
           {both + "--activation relu --coefficient 6", "--coefficient"},
           {both + "--prologue-activation relu --prologue-coefficient 6", "--prologue-coefficient"},
           {both + "--prologue-per image", "--prologue-a"},
           {both + "--epsilon 1", "--channel-norm"},
           {both + "--channel-norm rms", "--normalized"},
           {both + "--mean m.npy", "--statistics"},
           {both + "--statistics image", "--mean"},
           {both + "--statistics image --norm-groups 0 --next-a a.npy", "at least 1"},
           {both + "--statistics image --mean ./y.npy", "--output and --mean name the same file"},
           {both + "--statistics image --variance x.npy", "choose another --variance"},
           {both + "--source-scale 2", "--source-scale needs --dtype e4m3"},
           {both + "--output-dtype f32", "--output-dtype needs --dtype e4m3"},
           {both + "--dtype i8 --output-scale 0", "--output-scale must be a positive number"},
           {both + "--dtype i8 --amax x.npy", "choose another --amax"},
           {both + "--raw x.npy", "--derivative"},
           {both + "--derivative relu", "needs a file for --raw"},
           {both + "--derivative identity", "--raw-norm-groups or --bias-gradient"},
           {both + "--derivative relu --activated x.npy --raw x.npy", "--raw has no effect"},
           {both + "--derivative relu --raw-norm-groups 0 --next-p p.npy", "at least 1"},
           {both + "--derivative relu --raw-norm-groups 1", "--norm-weight-gradient"},
           {both + "--derivative relu --derivative-coefficient 2", "leaky_relu"},
           {both + "--source-p x.npy", "--norm-backward"},
           {both + "--beta 2", "--residual"},
           {both + "--seed 2", "--fill"},
           {both + "--bias ''", "--bias: the value is empty"},
           {cpu + "--pass bgrad --grad-output x.npy --stride 2", "window"},
           {cpu + "--pass bgrad --grad-output x.npy --output-padding 1", "--output-padding"},
           {"bench t.csv --candidates 3", "--tune"},
           {"bench t.csv --in-process --timeout 3", "--timeout"},
           {"tune t.csv --budget 3", "--budget"},
           {"tune pack kernel --save rows.json", "--save"}}) {
    EXPECT_TRUE(kiln(arguments).is(2, words)) << arguments;
  }
  EXPECT_FALSE(fs::exists(folder / "y.npy"));
}

TEST_F(Cli, ConvFailsOnValuesPastTheRangeOfItsType) {
  save("large.npy", {1, 1, 2}, {1, -70000});
  save("largest.npy", {1, 1, 2}, {65504, 65519});
  save("tiny.npy", {1, 1, 2}, {1e-9F, 0});
  save("infinite.npy", {1, 1, 2}, {HUGE_VALF, 3});
  save("one.npy", {1, 1, 1}, {1});
  save("two.npy", {1, 1, 1}, {2});
  const std::string f16 = "conv --device cpu -o y.npy --dtype f16 ";
  EXPECT_TRUE(kiln(f16 + "--input large.npy --weight one.npy")
                  .is(1, "large.npy has -70000 at [0, 0, 1], which is past the range of f16"));
  EXPECT_TRUE(kiln(f16 + "--input largest.npy --weight two.npy").is(1, "result has values past"));
  EXPECT_TRUE(kiln(f16 + "--input tiny.npy --weight one.npy").is(1, "rounds to zero"));
  EXPECT_FALSE(fs::exists(folder / "y.npy"));
  EXPECT_EQ(conv("--dtype f16 --input largest.npy --weight one.npy").second,
            (Values{65504, 65504}));
  EXPECT_EQ(conv("--dtype f16 --input infinite.npy --weight two.npy").second,
            (Values{HUGE_VAL, 6}));
  EXPECT_EQ(conv("--input large.npy --weight two.npy").second, (Values{2, -140000}));
}

// The fake driver's kernels write nothing, so the output keeps the NaNs that it was filled with.
TEST_F(Cli, ACheckThatProvesNothingFails) {
  save("nan.npy", {1, 1, 2}, {NAN, NAN});
  const std::string verify = "conv --verify --weight-shape 1x1x1 --fill ones ";
  EXPECT_TRUE(kiln(verify + "--input nan.npy", fake).is(1, "proves nothing"));
  EXPECT_TRUE(kiln(verify + "--input-shape 0x1x2", fake).is(1, "is empty"));
  EXPECT_TRUE(kiln(verify + "--input-shape 1x1x2 --expression v", fake).is(1, "--expression"));
}

TEST_F(Cli, NoOutputReplacesAnInput) {
  save("x.npy", {1, 1, 3}, {1, 2, 3});
  save("b.npy", {1}, {1});
  fs::create_symlink("x.npy", folder / "link.npy");
  const auto inputs = [&] {
    return read_file(folder / "x.npy", kMiB) + read_file(folder / "b.npy", kMiB) +
           read_file(folder / "t.csv", kMiB);
  };
  const std::string before = inputs();
  const std::string conv = "conv --device cpu --input x.npy --weight x.npy --bias b.npy -o ";
  for (const std::string& arguments :
       {conv + "x.npy", conv + "./b.npy", conv + "link.npy", conv + "new/../x.npy",
        std::string("bench t.csv --save t.csv"), std::string("tune t.csv --save t.csv")}) {
    EXPECT_TRUE(kiln(arguments, fake).is(2, "would replace the input")) << arguments;
  }
  EXPECT_EQ(inputs(), before);
}

TEST_F(Cli, ConvWritesThroughALinkAndKeepsTheMode) {
  constexpr auto kPrivate = fs::perms::owner_read | fs::perms::owner_write;
  save("kept.npy", {1}, {0});
  fs::permissions(folder / "kept.npy", kPrivate);
  fs::create_symlink("kept.npy", folder / "y.npy");
  const std::string conv = "conv --device cpu --input-shape 1x1x3 --weight-shape 1x1x3 --fill ones";
  EXPECT_TRUE(kiln(conv + " -o y.npy").is(0));
  EXPECT_EQ(value_at(read_npy(folder / "kept.npy"), 0), 3);
  EXPECT_EQ(fs::status(folder / "kept.npy").permissions(), kPrivate);
  EXPECT_TRUE(kiln(conv + " -o .").is(1, "Is a directory"));
}

}  // namespace
}  // namespace kiln::tools
