#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "base/digest.h"

// Where NVRTC and the toolkit's headers are.
namespace kiln {

// Paths, and names for the loader, best first. KILN_NVRTC replaces them all.
std::vector<std::string> nvrtc_candidates();

// The include folders that belong with the NVRTC at `library`. Empty if there are none.
std::vector<std::filesystem::path> toolkit_folders_near(const std::filesystem::path& library);

// Identifies the headers in `folders` by their version, and those in `included` by content too.
Digest toolkit_digest(std::span<const std::filesystem::path> folders,
                      std::span<const std::string> included);

// The ELF build id, in hexadecimal, of the loaded library that holds `address`. May be empty.
std::string build_id(const void* address);

}  // namespace kiln
