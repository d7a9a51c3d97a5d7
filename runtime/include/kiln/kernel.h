#pragma once

#include <memory>
#include <string>

#include "kiln/launch.h"
#include "kiln/pack.h"

namespace kiln {

struct KernelResources {
  int registers = 0;
  int local_bytes = 0;  // spills and stack, for each thread
  int static_shared = 0;
  int max_threads = 0;
};

// A launchable kernel. It belongs to no context: a launch finds the function through its stream.
class KILN_API Kernel {
 public:
  virtual ~Kernel();

  void launch(const Launch& launch, Stream stream) const;

  // Compiles and loads for the stream's context, so that the first launch there doesn't.
  void preload(Stream stream = nullptr) const;

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] KernelResources resources(Stream stream = nullptr) const;
};

}  // namespace kiln
