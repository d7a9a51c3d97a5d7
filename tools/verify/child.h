#pragma once

#include <sys/types.h>

#include <functional>
#include <string>

#include "base/file.h"

namespace kiln::tools {

// A forked process, which dies with this object and with this process. The caller must have one
// thread.
class Child {
 public:
  // The child runs `body` and exits. Its argument is the writing end of a pipe.
  explicit Child(const std::function<void(int pipe)>& body);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  // The reading end, which closes when the child and its own children have gone.
  [[nodiscard]] int pipe() const { return pipe_.get(); }
  // How it ended; empty if it ended well.
  std::string wait();

 private:
  pid_t pid_ = 0;
  Descriptor pipe_;
};

}  // namespace kiln::tools
