#pragma once

#include <memory>
#include <string>

#include "store/pack_data.h"
#include "store/pack_files.h"

namespace kiln {

inline constexpr int kPackFormat = 1;
inline constexpr const char* kManifestName = "pack.json";

// Reads the pack.json of `files`, or another file of that form, and nothing else.
std::shared_ptr<PackData> read_manifest(const std::shared_ptr<PackFiles>& files,
                                        const std::string& name = kManifestName);

// A parameter's type as the manifest spells it: "f32*", "i64", "struct" or "tensor_map".
std::string type_name(const Param& param);

}  // namespace kiln
