#include "verify/supervisor.h"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <numeric>
#include <optional>
#include <set>
#include <string>

#include "kiln/error.h"
#include "verify/child.h"

namespace kiln::tools {
namespace {

constexpr char kBegin = 'b', kEnd = 'e', kReport = 'r', kFinish = 'f', kAbandon = 'a';

struct MessageHead {
  std::size_t kind = 0;
  std::size_t item = 0;
  std::size_t length = 0;
};

bool read_all(int pipe, void* to, std::size_t bytes) {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = read(pipe, static_cast<char*>(to) + done, bytes - done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

struct Outcome {
  std::optional<std::size_t> item;  // whose step was open at the end
  std::string step;
  std::string cause;  // empty if the child ended well
};

Outcome watch(const Supervision& supervision, Child child, std::set<std::size_t>& pending) {
  using Clock = std::chrono::steady_clock;
  const int pipe = child.pipe();
  Outcome outcome;
  Clock::time_point deadline;
  for (;;) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    pollfd wanted{pipe, POLLIN, 0};
    const int ready = poll(&wanted, 1, outcome.item ? static_cast<int>(std::max(left, 0L)) : -1);
    if (ready < 0 && errno == EINTR) continue;
    if (ready == 0) {
      outcome.cause = fmt::format("no result within {} s",
                                  std::chrono::duration<double>(supervision.timeout).count());
      return outcome;
    }
    MessageHead head;
    std::string text;
    if (read_all(pipe, &head, sizeof head)) text.resize(head.length);
    if (head.kind == 0 || !read_all(pipe, text.data(), text.size())) {
      outcome.cause = child.wait();
      return outcome;
    }
    switch (head.kind) {
      case kBegin:
        outcome = {head.item, text};
        deadline = Clock::now() + supervision.timeout;
        break;
      case kEnd: outcome = {}; break;
      case kReport: supervision.on_report(head.item, text); break;
      case kFinish: pending.erase(head.item); break;
      default: outcome.cause = text; return outcome;
    }
  }
}

}  // namespace

void supervise(const Supervision& supervision) {
  std::vector<std::size_t> items(supervision.items);
  std::iota(items.begin(), items.end(), 0);
  if (supervision.in_process) {
    Worker worker(supervision, -1);
    supervision.work(worker, items);
    return;
  }
  for (std::set<std::size_t> pending(items.begin(), items.end()); !pending.empty();) {
    const auto work = [&](int pipe) {
      Worker worker(supervision, pipe);
      try {
        supervision.work(worker, {pending.begin(), pending.end()});
      } catch (const std::exception& error) {
        worker.abandon(error.what());
      }
    };
    const Outcome outcome = watch(supervision, Child(work), pending);
    if (outcome.item) {
      pending.erase(*outcome.item);
      supervision.on_lost(*outcome.item, outcome.step, outcome.cause);
    } else if (outcome.cause.empty()) {
      return;
    } else {
      throw Error(ErrorCode::kInternal, outcome.cause);
    }
  }
}

void Worker::send(char kind, std::size_t item, std::string_view text) {
  const std::scoped_lock lock(mutex_);
  if (pipe_ < 0) {
    if (kind == kReport) supervision_.on_report(item, text);
    return;
  }
  const MessageHead head{static_cast<std::size_t>(kind), item, text.size()};
  std::string message(reinterpret_cast<const char*>(&head), sizeof head);
  message += text;
  for (std::string_view rest = message; !rest.empty();) {
    const ssize_t count = write(pipe_, rest.data(), rest.size());
    if (count < 0 && errno != EINTR) _exit(1);
    rest.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

void Worker::begin_step(std::size_t item, std::string_view step) { send(kBegin, item, step); }
void Worker::end_step() { send(kEnd, 0, {}); }
void Worker::report(std::size_t item, std::string_view text) { send(kReport, item, text); }
void Worker::finish(std::size_t item) { send(kFinish, item, {}); }

void Worker::abandon(std::string_view cause) {
  if (pipe_ < 0) throw Error(ErrorCode::kKernelFailed, std::string(cause));
  send(kAbandon, 0, cause);
  _exit(1);
}

}  // namespace kiln::tools
