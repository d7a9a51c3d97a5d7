#include "embedded_saxpy.h"
#include "launch/pack_build.h"
#include "store/helpers.h"

namespace kiln::store_test {
namespace {

TEST(KilnAddPack, EmbedsABuiltPack) {
  const KernelPack pack = embedded_saxpy();
  EXPECT_THAT(verify_pack(pack), IsEmpty());
  KernelManager manager(options_with("off", {}, false));
  for (const Arch arch : {kAmpere, kHopper}) {
    EXPECT_EQ(manager.compile(pack, "saxpy", arch).origin, Origin::kPack);
  }
}

}  // namespace
}  // namespace kiln::store_test
