#include "base/shared_library.h"

#include <dlfcn.h>
#include <link.h>

namespace kiln {
namespace {

constexpr int kFlags = RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE;

}  // namespace

std::optional<SharedLibrary> SharedLibrary::open(const std::string& name, std::string* why) {
  if (void* handle = dlopen(name.c_str(), kFlags)) return SharedLibrary(handle);
  const char* reason = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread
  if (why != nullptr) *why = reason != nullptr ? reason : name + " can't be opened";
  return std::nullopt;
}

std::optional<SharedLibrary> SharedLibrary::find_loaded(const std::string& name) {
  if (void* handle = dlopen(name.c_str(), kFlags | RTLD_NOLOAD)) return SharedLibrary(handle);
  return std::nullopt;
}

std::string SharedLibrary::path() const {
  link_map* map = nullptr;
  if (dlinfo(handle_.get(), RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) return {};
  return map->l_name;
}

void* SharedLibrary::find(const char* name) const { return dlsym(handle_.get(), name); }

void SharedLibrary::Close::operator()(void* handle) const { dlclose(handle); }

}  // namespace kiln
