#include "tools/cli.h"

// The command's usage, and the subcommands that take a workload table.
namespace kiln::tools {
namespace {

TEST_F(Cli, UsageErrorsHaveTheirOwnStatus) {
  EXPECT_TRUE(kiln("--help").is(0, "precompile"));
  EXPECT_TRUE(kiln("").is(2, "Usage"));
  EXPECT_TRUE(kiln("convolve").is(2, "convolve"));
  EXPECT_TRUE(kiln("bench").is(2, "TABLE"));
  EXPECT_TRUE(kiln("bench t.csv --runs 0").is(2, "--runs is 0"));
  EXPECT_TRUE(kiln("bench --suite three t.csv").is(2, "there are one, two"));
  EXPECT_TRUE(kiln("bench absent.csv").is(1, "absent.csv"));
  EXPECT_TRUE(kiln("precompile t.csv --arch h9 -o pack").is(2, "--arch"));
}

TEST_F(Cli, InfoWorksWithAndWithoutAGpu) {
  EXPECT_TRUE(kiln("info").is(0, "none"));
  const Json report = Json::parse(kiln("info --json", fake + " KILN_JIT=off").out);
  EXPECT_EQ(report["devices"][0]["arch"], "sm_90a");
  EXPECT_EQ(report["settings"]["KILN_JIT"], false);
  EXPECT_TRUE(kiln("info", "KILN_JIT=perhaps").is(1, "KILN_JIT"));
}

TEST_F(Cli, BenchKeepsEarlierResultsUntilItHasTimedARow) {
  write_file(folder / "rows.json", "earlier");
  const std::string bench = "bench t.csv --suite two --save rows.json";
  EXPECT_TRUE(kiln(bench).is(1, "CUDA"));
  EXPECT_TRUE(kiln(bench, fake + " KILN_JIT=0").is(1, "FAILED"));
  EXPECT_EQ(read_file(folder / "rows.json", kMiB), "earlier");
  EXPECT_TRUE(kiln(bench, fake).is(1, "WRONG"));
  EXPECT_EQ(Json::parse(read_file(folder / "rows.json", kMiB))["rows"].size(), 1);
}

TEST_F(Cli, BenchReportsEveryRowThoughEachIsWrong) {
  EXPECT_TRUE(kiln("bench t.csv").is(1, "CUDA"));
  const Result result = kiln("bench t.csv --pass fwd --json --save rows.json", fake);
  EXPECT_TRUE(result.is(1, "2 rows"));
  EXPECT_EQ(result.out, read_file(folder / "rows.json", kMiB));
  const Json rows = Json::parse(result.out)["rows"];
  ASSERT_EQ(rows.size(), 2);
  EXPECT_EQ(rows[0]["pass"], "fwd_bias_relu");
  EXPECT_EQ(rows[1]["workload"]["layers"][0]["weight"], Json({5, 3, 3}));
  for (const Json& row : rows) EXPECT_EQ(row["status"], "wrong");
}

// The sample is never made again: keys may be added, but none may go or change its type.
TEST_F(Cli, BenchKeepsTheKeysOfFormatOne) {
  const Json sample = Json::parse(read_file("tests/data/bench-v1.json", kMiB)).flatten();
  const Json report =
      Json::parse(kiln("bench t.csv --suite two --tune --candidates 1 --json", fake).out).flatten();
  EXPECT_EQ(report.at("/format"), 1);
  for (const auto& [key, value] : sample.items()) {
    ASSERT_TRUE(report.contains(key)) << key;
    EXPECT_STREQ(report[key].type_name(), value.type_name()) << key;
  }
}

TEST_F(Cli, TuneNeedsSomewhereToKeepItsWinners) {
  EXPECT_TRUE(kiln("tune t.csv", "KILN_CACHE_DIR=off").is(1, "KILN_CACHE_DIR"));
}

TEST_F(Cli, PrecompileCarriesTheWinnersThatTuneRecorded) {
  EXPECT_TRUE(kiln("tune t.csv --suite two --candidates 2", fake).is(1, "two/b fwd"));
  ASSERT_TRUE(kiln("precompile t.csv --suite two --arch native -o pack", fake).is(0));
  EXPECT_TRUE(kiln("pack show pack").is(0, "1 tuning record"));
}

TEST_F(Cli, APrecompiledTableRunsWithNoCompiler) {
  ASSERT_TRUE(kiln("precompile t.csv --suite one --arch sm_90a -o pack").is(0, "2 problems"));
  const std::string deployed = fake + " KILN_CACHE_DIR=off KILN_JIT=0 KILN_NVRTC=off";
  const auto layer = [](const std::string& input, const std::string& activation) {
    return fmt::format(
        "conv --layout channels_last --input-shape {} --weight-shape 64x3x3x64 --pad 1 "
        "--bias fill --activation {} --fill ones",
        input, activation);
  };
  const std::string with_pack = deployed + " KILN_PACK_PATH=pack";
  EXPECT_TRUE(kiln(layer("2x9x7x64", "relu"), with_pack).is(0, "0 compiled"));
  EXPECT_TRUE(kiln(layer("1x9x7x64", "relu"), with_pack).is(0, "0 compiled"))
      << "a short last batch";
  EXPECT_TRUE(kiln(layer("2x9x7x64", "relu"), deployed).is(1, "KILN_JIT"));
}

TEST_F(Cli, AFusedRowIsPrecompiledAndBenched) {
  write_file(folder / "fused.csv",
             "n,c,k,input,filter,pad,padding_mode,prologue,statistics,norm_groups\n"
             "2,4,6,9,3,1,circular,a_image_relu,image,3\n");
  ASSERT_TRUE(kiln("precompile fused.csv --arch native -o pack", fake).is(0));
  const std::string deployed = fake + " KILN_CACHE_DIR=off KILN_JIT=0 KILN_PACK_PATH=pack";
  const Json row = Json::parse(kiln("bench fused.csv --json", deployed).out)["rows"].at(0);
  EXPECT_TRUE(row.contains("us")) << row;
  EXPECT_EQ(row["workload"]["layers"][0]["padding_mode"], "circular");
  EXPECT_EQ(row["workload"]["prologue"]["per"], "image");
  EXPECT_EQ(row["workload"]["statistics"]["norm_groups"], 3);
}

TEST_F(Cli, An8BitRowIsPrecompiledAndBenched) {
  write_file(folder / "8.csv",
             "n,c,k,input,filter,passes,dtype,output_dtype,quantization\n"
             "2,4,6,9,3,dgrad,e5m2,bf16,channel_amax\n");
  ASSERT_TRUE(kiln("precompile 8.csv --arch native --algorithm direct -o pack", fake).is(0));
  const std::string deployed = fake + " KILN_CACHE_DIR=off KILN_JIT=0 KILN_PACK_PATH=pack";
  const Json row =
      Json::parse(kiln("bench 8.csv --algorithm direct --json", deployed).out)["rows"].at(0);
  EXPECT_TRUE(row.contains("us")) << row;
  EXPECT_EQ(row["workload"]["dtype"], "e5m2");
  EXPECT_EQ(row["workload"]["output_dtype"], "bf16");
  EXPECT_EQ(row["workload"]["quantization"]["filter_scale"], "channel");
}

TEST_F(Cli, PrecompileLeavesAFolderThatIsNotItsOwn) {
  write_file(folder / "notes.txt", "mine");
  EXPECT_TRUE(kiln("precompile t.csv --arch h100 -o .").is(1));
  EXPECT_EQ(read_file(folder / "notes.txt", kMiB), "mine");
}

}  // namespace
}  // namespace kiln::tools
