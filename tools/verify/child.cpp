#include "verify/child.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <cstring>

#include "kiln/error.h"

namespace kiln::tools {
namespace {

[[noreturn]] void fail(std::string_view action) {
  throw Error(ErrorCode::kIo, fmt::format("can't {}: {}", action, std::strerror(errno)));
}

}  // namespace

Child::Child(const std::function<void(int)>& body) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) fail("make a pipe");
  pipe_ = Descriptor(ends[0]);
  const Descriptor to_parent(ends[1]);
  const pid_t parent = getpid();
  std::fflush(nullptr);
  pid_ = fork();
  if (pid_ < 0) fail("start a process");
  if (pid_ > 0) return;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  try {
    body(to_parent.get());
  } catch (...) {
    _exit(1);
  }
  std::fflush(nullptr);
  _exit(0);
}

Child::~Child() {
  if (pid_ == 0) return;
  kill(pid_, SIGKILL);
  while (waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
}

std::string Child::wait() {
  int status = 0;
  while (waitpid(pid_, &status, 0) < 0 && errno == EINTR) {
  }
  pid_ = 0;
  if (WIFSIGNALED(status)) return fmt::format("the process died: {}", strsignal(WTERMSIG(status)));
  return status == 0 ? "" : fmt::format("the process ended with status {}", WEXITSTATUS(status));
}

}  // namespace kiln::tools
