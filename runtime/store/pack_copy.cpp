#include "store/pack_copy.h"

#include "store/source_unit.h"

namespace kiln {

PackDraft::Kernel& add_with_sources(PackDraft& draft, const PackData& pack,
                                    const KernelData& kernel) {
  PackDraft::Kernel& copy = draft.kernels.emplace_back();
  copy.spec = kernel.spec;
  copy.built_from = kernel.built_from;
  if (!kernel.source || !pack.files) return copy;
  const Snapshot snapshot = kernel.source->snapshot();
  copy.source = kernel.source->path();
  copy.options = kernel.source->given_options();
  copy.include_dirs = kernel.source->given_dirs();
  copy.built_from = kernel.source_digest(snapshot.key);
  for (const std::string& path : snapshot.pack_paths) {
    if (!draft.sources.contains(path)) draft.sources[path] = pack.files->read_text(path);
  }
  return copy;
}

void write_kernel_pack(const KernelPack& pack, std::string_view name, const CompiledKernel& code,
                       Arch arch, const std::filesystem::path& folder) {
  PackDraft draft;
  add_with_sources(draft, *PackData::of(pack), PackData::of(pack)->at(name)).add_image(code, arch);
  write_pack(draft, folder);
}

}  // namespace kiln
