#include <cstring>

#include "formats/npy.h"
#include "support/helpers.h"

namespace kiln::test {
namespace {

class StoreCommands : public testing::Test {
 protected:
  Outcome kiln(std::vector<std::string> words, std::vector<std::string> settings = {}) {
    settings.insert(settings.begin(), "KILN_CACHE_DIR=" + at("cache"));
    words.insert(words.begin(), sibling("kiln"));
    words.insert(words.begin(), settings.begin(), settings.end());
    return execute(words);
  }

  static void expect(const Outcome& outcome, int status, const std::string& text) {
    EXPECT_EQ(outcome.status, status) << outcome.output;
    EXPECT_THAT(outcome.output, HasSubstr(text));
  }

  [[nodiscard]] std::string at(const char* name) const { return folder / name; }

  static std::string fake_driver() {
    return "LD_LIBRARY_PATH=" + sibling("../tests/support").string();
  }

  // On the fake driver, whose kernels do nothing.
  Outcome run(std::vector<std::string> words, std::vector<std::string> settings = {}) {
    words.insert(words.begin(), "run");
    words.insert(words.end(), {"--out-dir", at("out")});
    settings.push_back(fake_driver());
    return kiln(words, settings);
  }

  std::string array(const std::string& name, DataType type, std::vector<std::int64_t> shape) {
    std::size_t bytes = size_of(type);
    for (const std::int64_t size : shape) bytes *= static_cast<std::size_t>(size);
    tools::write_npy(folder / (name + ".npy"),
                     {type, std::move(shape), std::string(bytes, name[0])});
    return name + "=" + (folder / (name + ".npy")).string();
  }

  Folder folder;
};

TEST_F(StoreCommands, BuildingTwiceGivesTheSameBytes) {
  Files files = files_in(kSaxpy);
  files["saxpy.cu"] = "namespace {\n" + files["saxpy.cu"] + "}\n";  // NVRTC would name it at random
  for (const auto& [name, text] : files)
    folder.write({{"in/" + name, text}, {"moved/" + name, text}});
  expect(kiln({"pack", "build", at("in"), "--arch", "sm_80,sm_90a", "-o", at("a")}), 0, "2 images");
  expect(kiln({"pack", "build", at("moved"), "--arch", "h100", "--arch", "sm_80", "-o", at("b")},
              {"KILN_CACHE_DIR=off"}),
         0, "2 images");
  EXPECT_EQ(files_in(at("a")), files_in(at("b")));
  expect(kiln({"cache", "show", "--json"}), 0, "\"entries\": 2");
  expect(kiln({"cache", "prune"}), 0, "Entries  2");
  expect(kiln({"cache", "prune", "--max", "6K"}), 0, "Entries  1");
  expect(kiln({"cache", "prune", "--max", "lots"}), 2, "'lots'");
  expect(kiln({"cache", "clear"}), 0, "Entries  0");
}

TEST_F(StoreCommands, ShowAndVerifyNeedNoCompiler) {
  fs::copy("tests/data/sealed.kpack", at("p"), fs::copy_options::recursive);
  const std::vector<std::string> bare = {"KILN_NVRTC=off"};
  expect(kiln({"pack", "show", at("p")}, bare), 0, "f32* y[n], inout");
  expect(kiln({"pack", "show", at("p"), "--json"}, bare), 0, R"("arch": "sm_90a")");
  expect(kiln({"pack", "verify", at("p")}, bare), 0, "ok");
  expect(kiln({"pack", "build", kSaxpy, "--arch", "sm_80", "-o", at("q")}, bare), 1, "KILN_NVRTC");
  fs::remove_all(folder / "p/images");
  expect(kiln({"pack", "verify", at("p")}, bare), 1, "No such file");
  expect(kiln({"pack", "verify", at("p"), "--json"}, bare), 1, "\"ok\": false");
}

TEST_F(StoreCommands, AFailedBuildLeavesNothing) {
  folder.write({{"in/pack.json", files_in(kSaxpy)["pack.json"]}, {"in/saxpy.cu", "nonsense"}});
  expect(kiln({"pack", "build", at("in"), "--arch", "sm_80", "-o", at("out")}), 1, "saxpy.cu(1)");
  expect(kiln({"pack", "build", at("in"), "--arch", "sm_8x", "-o", at("out")}), 2, "sm_8x");
  expect(kiln({"pack", "build", at("in"), "--arch", "sm_80", "-o", at("in")}), 2, "the input");
  expect(kiln({"pack", "build", kSaxpy, "--arch", "sm_80", "-o", at("in")}), 1, "would lose");
  EXPECT_FALSE(fs::exists(at("out")));
  EXPECT_EQ(files_in(at("in")).size(), 2);
}

TEST_F(StoreCommands, ABuiltPackIsNotItsOwnOutput) {
  fs::copy("tests/data/sealed.kpack", at("p"), fs::copy_options::recursive);
  const Files before = files_in(at("p"));
  fs::create_symlink("p", at("link"));
  expect(kiln({"pack", "build", at("p"), "--arch", "sm_75", "-o", at("link")}), 2, "the input");
  EXPECT_EQ(files_in(at("p")), before);
}

TEST_F(StoreCommands, BuildsIntoTheWorkingDirectory) {
  fs::create_directory(at("here"));
  const std::string script = R"(cd "$1" && "$2" pack build "$3" --arch sm_80 -o . && ls)";
  expect(execute({"KILN_CACHE_DIR=off", "/bin/sh", "-c", script, "sh", at("here"), sibling("kiln"),
                  fs::absolute(kSaxpy)}),
         0, "pack.json");
}

TEST_F(StoreCommands, ImportsAndRunsTritonKernels) {
  expect(kiln({"pack", "import", "tests/data/triton", "-o", at("p")}), 0, "5 kernels");
  expect(kiln({"pack", "verify", at("p")}), 0, "ok");
  const std::string x = array("x", DataType::kF32, {24, 32});
  expect(run({at("p"), "clustered", x, "out=zeros:768"}), 2, "leaves --grid to the caller");
  expect(run({at("p"), "clustered", x, "out=zeros:768", "--grid", "3"}), 0,
         "grid 6x1x1 and block 128x1x1");
  expect(run({at("p"), "device_map", x, "out=zeros:24x32", "rows=24", "--grid", "3"}), 0,
         "out.npy");
  EXPECT_THAT(tools::read_npy(folder / "out/out.npy").shape, ElementsAre(24, 32));
  expect(run({at("p"), "scale_add", x, "y=null", "out=null", "alpha=1", "n=17", "--grid", "1"}), 1,
         "multiple of 16");
}

TEST_F(StoreCommands, RunsPrecompiledWorkWithNoCompiler) {
  expect(kiln({"pack", "build", kSaxpy, "--arch", "sm_90a", "-o", at("p")}), 0, "1 image");
  const std::vector<std::string> words = {
      kSaxpy, "saxpy", array("x", DataType::kF32, {1000}), array("y", DataType::kF32, {10, 100}),
      "a=2",  "n=1000"};
  expect(run(words, {"KILN_NVRTC=off"}), 1, "no NVRTC");
  expect(run(words, {"KILN_NVRTC=off", "KILN_JIT=0", "KILN_PACK_PATH=" + at("p")}), 0,
         "grid 4x1x1");
  EXPECT_EQ(files_in(at("out")), (Files{{"y.npy", content_of(at("y.npy"))}}));
}

TEST_F(StoreCommands, TakesAKernelFromSourceThroughTuningToAPack) {
  const std::string source = "examples/tiled.kpack";
  const std::string x = array("x", DataType::kF16, {30, 40});
  const std::string weights = array("weights", DataType::kF32, {5, 5});
  const Outcome tuned = kiln({"tune", source, "filter", x, "height=30", "width=40", "--set",
                              weights, "--with", "T=f16,rows=4,each=4"},
                             {fake_driver()});
  expect(tuned, 0, "Recorded columns=");
  expect(kiln({"pack", "build", source, "--arch", "sm_90a", "-o", at("p")}), 0, "3 kernels");
  const std::vector<std::string> bare = {"KILN_JIT=0", "KILN_NVRTC=off", "KILN_CACHE_DIR=off"};
  expect(run({at("p"), "filter", x, "height=30", "width=40", "--set", weights, "--with", "T=f16"},
             bare),
         0, "each=4,rows=4, tuned for size 30x40");
  expect(run({at("p"), "filter", x, "height=20", "width=40", "--with", "T=f16"}, bare), 0,
         "the nearest size, 30x40, not for 20x40");
  expect(run({at("p"), "filter", "x=zeros:4", "height=2", "width=2"}, bare), 0, "not tuned");
  expect(run({at("p"), "filter", "--with", "T"}), 2, "NAME=VALUE");
}

TEST_F(StoreCommands, RunRefusesWrongArguments) {
  const std::string x = array("x", DataType::kF32, {1000});
  const std::string y = array("y", DataType::kF32, {1000});
  expect(run({kSaxpy, "saxpy", x, y, "a=2"}), 2, "n (i64): no value is given");
  expect(run({kSaxpy, "saxpy", x, y, "a=2", "n=1", "n=2"}), 2, "given twice");
  expect(run({kSaxpy, "saxpy", x, y, "a=2", "N=1"}), 2, "did you mean 'n'");
  expect(run({kSaxpy, "saxpy", x, y, "a=2", "n=1.5"}), 2, "'1.5' isn't a value of that type");
  expect(run({kSaxpy, "saxpy", x, y, "a=1e99", "n=1"}), 2, "'1e99'");
  expect(run({kSaxpy, "saxpy", x, y, "a=2", "n=1001"}), 1,
         "1000 elements, but the kernel uses n = 1001");
  expect(kiln({"run", kSaxpy, "saxpy", x, y, "a=2", "n=1", "--out-dir", folder.path()}), 2,
         "replace the input");
  expect(kiln({"run", kSaxpy, "saxpy", x, "y=zeros:1", "a=2", "n=1", "--set", y, "--out-dir",
               folder.path()}),
         2, "replace the input");
  expect(run({kSaxpy, "saxpy", array("x", DataType::kF64, {1000}), y, "a=2", "n=1"}), 1,
         "holds f64");
  EXPECT_FALSE(fs::exists(at("out")));
}

TEST_F(StoreCommands, RunRefusesWhatFloat8WouldSaturate) {
  folder.write({{"in/k.cu", "extern \"C\" __global__ void k(void*) {}"},
                {"in/pack.json", R"({"format": 1, "kernels": [{"name": "k", "source": "k.cu",
                    "params": [{"name": "x", "type": "e4m3*"}], "grid": [1], "block": [1]}]})"}});
  expect(run({at("in"), "k", array("x", DataType::kF32, {4})}), 1, "past the range of x (e4m3*)");
  expect(run({at("in"), "k", "x=" + array("A", DataType::kF32, {4}).substr(2)}), 0,
         "Ran k");  // 12.08
}

TEST_F(StoreCommands, RunsAKernelWithNoSignature) {
  folder.write({{"p/k.ptx", ptx()},
                {"p/pack.json",
                 R"({"format": 1, "kernels": [{"name": "k", "images": [{"file": "k.ptx"}]}]})"}});
  const std::string x = array("x", DataType::kI16, {5});
  expect(run({at("p"), "k", x, "n=5", "--grid", "2x3", "--block", "32"}), 2, "n:i32=5");
  expect(run({at("p"), "k", x, "n:i32=5", "--grid", "2x3", "--block", "32"}), 0, "grid 2x3x1");
  EXPECT_EQ(content_of(at("out/x.npy")), content_of(at("x.npy")));
}

TEST_F(StoreCommands, WithNoSignatureTheCodeGivesTheTypes) {
  folder.write(
      {{"p/k.cu", "__global__ void k(float*, int) {}"},
       {"p/pack.json",
        R"({"format": 1, "kernels": [{"name": "k", "source": "k.cu", "grid": 1, "block": 1}]})"}});
  const std::string x = array("x", DataType::kF32, {5});
  expect(run({at("p"), "k", x, "n:i64=5"}), 0, "grid 1x1x1");
  expect(run({at("p"), "k", x, "n:f32=5"}), 1, "is int, but the f32 5");
  expect(run({at("p"), "k", array("y", DataType::kF64, {5}), "n:i32=5"}), 1, "is float*, but f64*");
}

TEST_F(StoreCommands, EveryArchitectureAndFamilyIsBuiltAsAsked) {
  if (compiler_info()->major < 13) GTEST_SKIP() << "this NVRTC is older than these GPUs";
  folder.write({{"t.csv", "name,n,c,k,input,filter\nl,1,1,1,4,1\n"}});
  expect(kiln({"precompile", at("t.csv"), "--algorithm", "direct", "--arch",
               "sm_100f,sm_103,sm_110,sm_121", "-o", at("conv")}),
         0, "kernels");
  EXPECT_THAT(
      kiln({"pack", "show", at("conv")}).output,
      AllOf(HasSubstr("sm_100f cubin"), HasSubstr("sm_103a cubin"), HasSubstr("sm_110a cubin"),
            HasSubstr("sm_121a cubin"), Not(HasSubstr("sm_100a"))));
  expect(kiln({"pack", "verify", at("conv")}), 0, "ok");
  expect(kiln({"pack", "build", kSaxpy, "--arch", "sm_120f,gb10", "-o", at("p")}), 0, "2 images");
  expect(kiln({"pack", "verify", at("p")}), 0, "ok");
}

TEST_F(StoreCommands, AnOutsideLibraryIsReadButNotCopied) {
  folder.write({{"in/pack.json", R"({"format": 1, "kernels": [{"name": "k", "source": "k.cu",
                   "libraries": "mine", "grid": 1, "block": 1}]})"},
                {"in/k.cu", "#include <mine/a.h>\nextern \"C\" __global__ void k() { f(); }"},
                {"lib/mine/a.h", "#include \"b.h\""},
                {"lib/mine/b.h", "__device__ void f() {}"}});
  const std::vector<std::string> build = {"pack",   "build", at("in"), "--arch",
                                          "sm_90a", "-o",    at("p")};
  const std::string setting = "KILN_LIBRARIES=other=/nowhere:mine=" + at("lib");
  expect(kiln(build), 1, "KILN_LIBRARIES=mine=FOLDER");
  expect(kiln(build, {"KILN_LIBRARIES=" + at("lib")}), 1, "NAME=FOLDER");
  expect(kiln(build, {setting}), 0, "1 image");
  EXPECT_EQ(files_in(at("p")).size(), 3);
  expect(kiln({"pack", "verify", at("p")}), 0, "ok");
  EXPECT_EQ(run({at("p"), "k"}).status, 0);

  folder.write({{"lib/mine/b.h", "#error edited"}});
  expect(kiln(build, {setting}), 1, "edited");
}

TEST_F(StoreCommands, ShowsAKernelsCode) {
  expect(kiln({"pack", "show", kSaxpy, "--ptx", "saxpy", "--arch", "sm_80"}), 0, ".target sm_80");
  expect(kiln({"pack", "show", kSaxpy, "--arch", "sm_80"}), 2, "--ptx");

  // With no toolkit and no wheel in reach, the nvdisasm on PATH is the one.
  expect(kiln({"pack", "build", kSaxpy, "--arch", "sm_80", "-o", at("p")}), 0, "1 image");
  const auto sass = [&] {
    return kiln({"pack", "show", at("p"), "--sass", "saxpy", "--arch", "sm_80"},
                {"KILN_NVRTC=off", "VIRTUAL_ENV=", "CONDA_PREFIX=", "HOME=", "PATH=" + at("bin")});
  };
  expect(sass(), 1, "nvidia-cuda-nvdisasm");
  folder.write({{"bin/nvdisasm", "#!/bin/sh\nread -r start <\"$2\"; echo \"$1 $start\""}});
  fs::permissions(at("bin/nvdisasm"), fs::perms::owner_all);
  expect(sass(), 0, "--print-code \177ELF");
  folder.write({{"bin/nvdisasm", "#!/bin/sh\necho broken >&2; exit 1"}});
  fs::permissions(at("bin/nvdisasm"), fs::perms::owner_all);
  expect(sass(), 1, "broken");
}

TEST_F(StoreCommands, TritonsIntegersTakeEitherSign) {
  const auto seeded = [&](const char* seed) {
    return run({"tests/data/triton-versions", "seeded", array("arg0", DataType::kU32, {32}), seed,
                "--grid", "1"});
  };
  EXPECT_EQ(seeded("arg1=4294967295").status, 0);
  EXPECT_EQ(seeded("arg1=-1").status, 0);
  expect(seeded("arg1=4294967296"), 2, "isn't a value of that type");
}

}  // namespace
}  // namespace kiln::test
