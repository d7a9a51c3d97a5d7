#include <fmt/core.h>

#include <bit>
#include <cstring>

#include "emulator/tests/rig.h"
#include "support/fake/tensor_map.h"

// Mostly forms that the convolutions don't use, and so don't vouch for. Expected values follow from
// the PTX ISA's definitions.
namespace kiln::emulator::testing {
namespace {

using u32 = std::uint32_t;
using ::testing::HasSubstr;

TEST(Results, OfSingleInstructions) {
  // What lane 5 has in %r0 afterwards.
  const std::vector<std::pair<std::string, u32>> cases = {
      {"mul.hi.s32 %r0, -2, 3;", 0xFFFFFFFF},
      {"mul.hi.u32 %r0, -2, 3;", 2},
      {"mul.wide.s16 %r0, 0xFFFF, 3;", 0xFFFFFFFD},
      {"mul.hi.u64 %d0, -1, 10; cvt.u32.u64 %r0, %d0;", 9},
      {"div.s32 %r0, -7, 2;", 0xFFFFFFFD},
      {"rem.s32 %r0, -7, 2;", 0xFFFFFFFF},
      {"shr.s32 %r0, -8, 40;", 0xFFFFFFFF},
      {"shl.b32 %r0, 1, 32;", 0},
      {"add.u16 %h0, 0xFFFF, 3; shr.u16 %h0, %h0, 1; cvt.u32.u16 %r0, %h0;", 1},
      {"shf.l.wrap.b32 %r0, 0x80000000, 1, 33;", 3},
      {"bfe.s32 %r0, 0x0F00, 8, 4;", 0xFFFFFFFF},
      {"bfi.b32 %r0, 0xAB, 0x11111111, 8, 4;", 0x11111B11},
      {"prmt.b32 %r0, 0x33221180, 0x77665544, 0x8714;", 0xFF771144},
      {"lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0xCA;", 0xCA},
      {"dp2a.hi.s32.u32 %r0, 0xFFFF0002, 0x03040000, 10;", 15},
      {"cvt.rn.f16x2.f32 %r0, 2049.0, 2051.0;", 0x68006802},
      {"cvt.rn.f16x2.f32 %r0, 65520.0, 0f33C00000;", 0x7C000002},
      {"cvt.rz.relu.bf16x2.f32 %r0, -1.0, 0f3F81FFFF;", 0x00003F81},
      {"cvt.rn.satfinite.e4m3x2.f32 %h0, 17.0, -19.0; cvt.u32.u16 %r0, %h0;", 0x58DA},
      {"cvt.rn.satfinite.e4m3x2.f32 %h0, 470.0, 0fFF800000; cvt.u32.u16 %r0, %h0;", 0x7EFE},
      {"cvt.rn.satfinite.e4m3x2.f32 %h0, 0f7FC00000, 0f3B400000; cvt.u32.u16 %r0, %h0;", 0x7F02},
      {"cvt.rn.satfinite.e5m2x2.f32 %h0, 65000.0, -1.125; cvt.u32.u16 %r0, %h0;", 0x7BBC},
      {"cvt.rn.satfinite.relu.e4m3x2.f16x2 %h0, 0x3C00BC00; cvt.u32.u16 %r0, %h0;", 0x3800},
      {"cvt.rn.f16x2.e4m3x2 %r0, 0x7E81;", 0x5F009800},
      {"cvt.rn.f16x2.e4m3x2 %r0, 0x7F78;", 0x7FFF5C00},
      {"cvt.rn.f16x2.e5m2x2 %r0, 0x7C81;", 0x7C008100},
      {"cvt.pack.sat.s8.s32.b32 %r0, 200, -300, 0x12345678;", 0x56787F80},
      {"cvt.pack.sat.u16.s32 %r0, -1, 70000;", 0x0000FFFF},
      {"cvt.sat.s8.s32 %r0, -129;", 0xFFFFFF80},
      {"cvt.rni.s32.f32 %r0, -2.5;", 0xFFFFFFFE},
      {"cvt.rni.sat.s8.f32 %r0, 127.5;", 127},
      {"cvt.rn.f32.s8 %r0, 0x1FF;", 0xBF800000},
      {"redux.sync.max.u32 %r0, %thread, -1;", 31},
      {"atom.global.max.u32 %r0, [%memory+1024], %thread;", 4},
      {"cvt.rna.tf32.f32 %r0, 0f3F801000;", 0x3F802000},
      {"mov.b16 %h0, 0x8001; cvt.f32.f16 %r0, %h0;", 0xB3800000},
      {"cvt.rzi.s32.f32 %r0, 0fCF800000;", 0x80000000},
      {"cvt.rmi.s32.f32 %r0, -1.25;", 0xFFFFFFFE},
      {"cvt.rp.f32.u32 %r0, 0x1000001;", 0x4B800001},
      {"fma.rm.f32 %r0, 0f00000001, -1.0, 1.0;", 0x3F7FFFFF},
      {"fma.rn.f16x2 %r0, 0x40003C00, 0x42004200, 0x3C00BC00;", 0x47004000},
      {"max.f32 %r0, 0f7FC00000, 1.0;", 0x3F800000},
      {"max.NaN.f32 %r0, 0f7FC00000, 1.0;", 0x7FFFFFFF},
      {"setp.ne.f32 %p, 0f7FC00000, 1.0; selp.u32 %r0, 1, 2, %p;", 2},
      {"setp.neu.f32 %p, 0f7FC00000, 1.0; selp.u32 %r0, 1, 2, %p;", 1},
      {"st.shared.u8 [%my_smem], 0x80; ld.shared.s8 %r0, [%my_smem];", 0xFFFFFF80},
      {"shfl.sync.up.b32 %r0, %thread, 2, 0x1C00, -1;", 5},
      {"shfl.sync.down.b32 %r0, %thread, 2, 0x181F, -1;", 7},
      {"shfl.sync.idx.b32 %r0, %thread, 2, 0x1C1F, -1;", 6},
      {"setp.lt.u32 %p, %thread, 3; vote.sync.ballot.b32 %r0, %p, -1;", 7},
      {"redux.sync.add.u32 %r0, %thread, -1;", 496},
      {"setp.lt.u32 %p, %thread, 9; bar.red.popc.u32 %r0, 0, %p;", 9},
      {"atom.global.add.u32 %r0, [%memory+1024], 3;", 15},
      // Element (row, column) starts as 8 * row + column. Lane 5 holds (1, 2) and (1, 3).
      {"mad.lo.u32 %r1, %thread, 0x20002, 0x10000;"
       "movmatrix.sync.aligned.m8n8.trans.b16 %r0, %r1;",
       25 << 16 | 17},
      // Lanes leave the loop one by one, through a block that lies after the join.
      {"mov.u32 %r1, 0; loop: setp.eq.u32 %p, %r1, %thread; @%p bra out; add.u32 %r1, %r1, 1;"
       "bra loop; join: shfl.sync.bfly.b32 %r0, %r1, 2, 31, -1; bra end; out: bra join; end:",
       7}};
  for (const auto& [body, expected] : cases) {
    Rig rig;
    ASSERT_EQ(rig.fault(body + "st.global.u32 [%mine], %r0;"), "");
    EXPECT_EQ(rig.memory[5 * 4], expected) << body;
  }
}

// Small integers, and how a kernel's operands hold them.
struct Factors {
  Factors(std::string_view of_a, std::string_view of_b, int size)
      : a_type(of_a), b_type(of_b), bytes(size) {}

  static std::vector<Factors> all() {
    return {{"f16", "f16", 2},   {"bf16", "bf16", 2}, {"tf32", "tf32", 4},
            {"e4m3", "e4m3", 1}, {"e5m2", "e4m3", 1}, {"s8", "s8", 1}};
  }
  [[nodiscard]] bool integers() const { return a_type == "s8"; }
  [[nodiscard]] std::string_view sum_type() const { return integers() ? "s32" : "f32"; }
  [[nodiscard]] std::string types() const {
    return fmt::format("{}.{}.{}", sum_type(), a_type, b_type);
  }

  static int a(int row, int k) { return (row * 5 + k * 3 + row * k) % 7 - 3; }
  static int b(int column, int k) { return (column * 3 + k * k + column / 7) % 5 - 2; }
  static int product(int row, int column, int depth) {
    int sum = 0;
    for (int k = 0; k < depth; ++k) sum += a(row, k) * b(column, k);
    return sum;
  }

  void put(Rig& rig, int offset, std::string_view type, int value) const {
    u32 bits = std::bit_cast<u32>(static_cast<float>(value));
    if (type == "bf16") bits >>= 16;
    if ((type == "f16" || type == "e5m2") && value != 0)
      bits = (bits >> 16 & 0x8000) | ((bits >> 13 & 0x3FFFF) - (112 << 10));
    if (type == "e5m2") bits >>= 8;
    if (type == "e4m3" && value != 0)
      bits = (bits >> 24 & 0x80) | ((bits >> 20 & 0x7FF) - (120 << 3));
    if (type == "s8") bits = value;
    std::memcpy(reinterpret_cast<char*>(rig.memory.data()) + offset, &bits, bytes);
  }

  // A thread's registers of A go in its 16 bytes from `offset` on, and those of B 512 further.
  void put_fragments(Rig& rig, int offset, int threads) const {
    for (int thread = 0; thread < threads; ++thread) {
      for (int byte = 0; byte < 16; byte += bytes) {
        const int word = byte / 4, within = (thread % 4 * 4 + byte % 4) / bytes;
        const int row = thread / 32 * 16 + thread % 32 / 4;
        const int at = offset + 16 * thread + byte;
        put(rig, at, a_type, a(row + word % 2 * 8, word / 2 * 16 / bytes + within));
        if (threads == 32) put(rig, at + 512, b_type, b(row, word * 16 / bytes + within));
      }
    }
  }

  // The threads have stored accumulators 4i to 4i + 3 in their 16 bytes from 2048i on.
  void expect_products(const Rig& rig, int threads, int columns, int depth) const {
    for (int thread = 0; thread < threads; ++thread) {
      for (int i = 0; i < columns / 2; ++i) {
        const int row = thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8;
        const int column = i / 4 * 8 + thread % 4 * 2 + i % 2;
        const int sum = product(row, column, depth);
        ASSERT_EQ(rig.memory[i / 4 * 512 + thread * 4 + i % 4],
                  integers() ? sum : std::bit_cast<u32>(static_cast<float>(sum)))
            << "row " << row << ", column " << column;
      }
    }
  }

  std::string_view a_type, b_type;
  int bytes;
};

TEST(Results, OfMmaInEachShape) {
  for (const Factors& factors : Factors::all()) {
    for (const bool deep : {false, true}) {
      const int depth = (deep ? 32 : 16) / factors.bytes;
      SCOPED_TRACE(fmt::format("{} k{}", factors.types(), depth));
      Rig rig;
      factors.put_fragments(rig, 0, 32);
      rig.run(fmt::format(
          "ld.global.v4.u32 {{%r0,%r1,%r2,%r3}}, [%mine]; ld.global.v2.u32 {{%r4,%r5}}, "
          "[%mine+512];"
          "mma.sync.aligned.m16n8k{0}.row.col.{1}.{2} {{%r0,%r1,%r2,%r3}}, {3}, "
          "{{0,0,0,0}};"
          "st.global.v4.u32 [%mine], {{%r0,%r1,%r2,%r3}};",
          depth, factors.types(), factors.sum_type(),
          deep ? "{%r0,%r1,%r2,%r3}, {%r4,%r5}" : "{%r0,%r1}, {%r4}"));
      factors.expect_products(rig, 32, 8, depth);
    }
  }
}

// The ISA's canonical layouts, with core matrices of eight 16-byte rows as the unit.
struct CoreLayout {
  static constexpr int kLeading = 2048, kStride = 1024;

  [[nodiscard]] int offset(int index, int k, int bytes) const {
    const int cores = width / 16;  // side by side in one swizzled row
    const int along = (transposed ? index : k) * bytes, down = transposed ? k : index;
    const int core = along / 16, group = down / 8;
    const bool swapped = transposed && cores == 1;
    const int plain = core / cores * (swapped ? stride() : leading()) +
                      group * (swapped ? leading() : stride()) + down % 8 * width +
                      core % cores * 16 + along % 16;
    return plain ^ (plain / 128 % cores * 16);
  }
  [[nodiscard]] int leading() const { return transposed ? kLeading : 512; }
  [[nodiscard]] int stride() const { return transposed && width == 16 ? 128 : kStride; }

  int width;
  bool transposed;
};

void check_wgmma(const Factors& factors, CoreLayout layout, bool from_registers) {
  SCOPED_TRACE(fmt::format("{}, rows of {} bytes, transposed {}, A in registers {}",
                           factors.types(), layout.width, layout.transposed, from_registers));
  constexpr int kB = 8192, kFragments = 16384;
  const int depth = 32 / factors.bytes;
  Rig rig;
  rig.launch.geometry.block.x = 128;
  factors.put_fragments(rig, kFragments, 128);
  for (int k = 0; k < depth; ++k) {
    for (int i = 0; i < 64; ++i) {
      factors.put(rig, layout.offset(i, k, factors.bytes), factors.a_type, Factors::a(i, k));
      if (i < 24)
        factors.put(rig, kB + layout.offset(i, k, factors.bytes), factors.b_type, Factors::b(i, k));
    }
  }
  const int flag = layout.transposed ? 1 : 0;
  const std::string options = factors.integers()   ? ""
                              : factors.bytes != 2 ? ", 1, 1"
                              : from_registers     ? fmt::format(", 1, 1, {}", flag)
                                                   : fmt::format(", 1, 1, {0}, {0}", flag);
  const u32 mode = layout.width == 16 ? 0 : 8 - std::countr_zero<u32>(layout.width);
  rig.run(fmt::format(
      R"(@%first mbarrier.init.shared.b64 [%smem+{0}], 1; bar.sync 0;
         @%first mbarrier.arrive.expect_tx.shared.b64 _, [%smem+{0}], {0};
         @%first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
             [%smem], [%memory], {0}, [%smem+{0}];
         mbarrier.try_wait.parity.shared.b64 %p, [%smem+{0}], 0;
         ld.global.v4.u32 {{%r12,%r13,%r14,%r15}}, [%mine+{0}];
         shr.u32 %r16, %smem, 4; or.b32 %r16, %r16, {1}; mov.b64 %d0, {{%r16, {2}}};
         add.u64 %d1, %d0, {3}; wgmma.fence.sync.aligned;
         wgmma.mma_async.sync.aligned.m64n24k{4}.{5}
             {{%r0,%r1,%r2,%r3,%r4,%r5,%r6,%r7,%r8,%r9,%r10,%r11}}, {6}, %d1, 0{7};
         wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
         st.global.v4.u32 [%mine], {{%r0,%r1,%r2,%r3}};
         st.global.v4.u32 [%mine+2048], {{%r4,%r5,%r6,%r7}};
         st.global.v4.u32 [%mine+4096], {{%r8,%r9,%r10,%r11}};)",
      kFragments, layout.leading() / 16 << 16, layout.stride() / 16 | mode << 30, kB / 16, depth,
      factors.types(), from_registers ? "{%r12,%r13,%r14,%r15}" : "%d0", options));
  factors.expect_products(rig, 128, 24, depth);
}

TEST(Results, OfWgmmaInEachLayout) {
  for (const Factors& factors : Factors::all()) {
    for (const int width : {16, 32, 64, 128}) {
      for (const bool from_registers : {false, true}) {
        check_wgmma(factors, {width, false}, from_registers);
        if (factors.bytes == 2) check_wgmma(factors, {width, true}, from_registers);
      }
    }
  }
}

TEST(Results, OfIntegerMmaStayExactPast24Bits) {
  Rig rig;
  rig.run(R"(mov.u32 %r4, 0x80808080; mov.u32 %r5, 0x7F7F7F7F;
             mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%r0,%r1,%r2,%r3},
                 {%r4,%r4,%r4,%r4}, {%r5,%r5}, {1000000001,0,0,0};
             st.global.u32 [%mine], %r0;)");
  EXPECT_EQ(rig.memory[0], 1000000001 - 32 * 128 * 127);
}

TEST(Results, OfFp8ConversionsKeepEveryFiniteValue) {
  for (const auto& [type, largest] : {std::pair("e4m3", 0x7EU), std::pair("e5m2", 0x7BU)}) {
    Rig rig;
    rig.launch.geometry.block.x = 256;
    rig.run(fmt::format(R"(cvt.u16.u32 %h0, %thread; cvt.rn.f16x2.{0}x2 %r0, %h0;
                           cvt.rn.satfinite.{0}x2.f16x2 %h1, %r0; st.global.u16 [%mine], %h1;)",
                        type));
    for (u32 bits = 0; bits < 256; ++bits) {
      if (bits % 128 > largest) continue;
      EXPECT_EQ(rig.memory[4 * bits], bits) << type;
    }
  }
}

TEST(Results, OfATensorStoreStopAtTheTensorsEdges) {
  Rig rig;
  // Three rows of ten words, twelve apart, and a box of 8 x 2.
  const fake::EncodedMap map{.address = reinterpret_cast<std::uint64_t>(&rig.memory[128]),
                             .strides = {48},
                             .last = {9, 2},
                             .box = {8, 2},
                             .steps = {1, 1},
                             .rank = 2,
                             .element_bytes = 4,
                             .swizzle_bytes = 16};
  std::memcpy(rig.memory.data(), &map, sizeof map);
  rig.run(R"(mad.lo.u32 %r1, %thread, 4, %smem; add.u32 %r0, %thread, 1; st.shared.u32 [%r1], %r0;
             fence.proxy.async; bar.sync 0;
             @%first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%memory, {4, 2}], [%smem];
             cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;)");
  std::vector<u32> expected(48);
  for (u32 i = 0; i < 6; ++i) expected[2 * 12 + 4 + i] = i + 1;
  EXPECT_THAT(std::span(rig.memory).subspan(128, 48), ::testing::ElementsAreArray(expected));
}

TEST(Profile, CountsWavefrontsAndSectors) {
  const auto profile = [](const std::string& body) {
    Rig rig;
    rig.launch.options.profile = true;
    return rig.run(body).profile;
  };
  const auto strided = [&](int stride, const char* access) {
    return profile(fmt::format("mad.lo.u32 %r9, %thread, {}, %smem; {}, [%r9];", stride, access));
  };
  const char* vector = "ld.shared.v4.u32 {%r0,%r1,%r2,%r3}";
  const char* matrices = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r0,%r1,%r2,%r3}";
  EXPECT_THAT(strided(0, "ld.shared.u32 %r0"), HasSubstr(" 1 shared wavefronts (1 ideal)"));
  EXPECT_THAT(strided(132, "ld.shared.u32 %r0"), HasSubstr(" 1 shared wavefronts (1 ideal)"));
  EXPECT_THAT(strided(128, "ld.shared.u32 %r0"), HasSubstr(" 32 shared wavefronts (1 ideal)"));
  EXPECT_THAT(strided(16, vector), HasSubstr(" 4 shared wavefronts (4 ideal)"));
  EXPECT_THAT(strided(32, vector), HasSubstr(" 8 shared wavefronts (4 ideal)"));
  EXPECT_THAT(strided(128, matrices), HasSubstr(" 32 shared wavefronts (4 ideal)"));
  EXPECT_THAT(strided(144, matrices), HasSubstr(" 4 shared wavefronts (4 ideal)"));
  EXPECT_THAT(profile("ld.global.u32 %r0, [%mine];"),
              HasSubstr(" 16 global sectors (128 bytes used)"));
  // The rig's seven, these two and the exit.
  EXPECT_THAT(profile("bar.sync 0; mov.u32 %r0, 1;"), HasSubstr(" 10 warp instructions"));
}

}  // namespace
}  // namespace kiln::emulator::testing
