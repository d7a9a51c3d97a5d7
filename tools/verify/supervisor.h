#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <mutex>
#include <string_view>
#include <vector>

// A kernel that faults ruins its process's context, and one that hangs never returns. So a long
// list of GPU work runs in a child process, which is replaced when either happens.
namespace kiln::tools {

class Worker;

struct Supervision {
  std::size_t items = 0;
  // Runs in the child, for the items that are still to do.
  std::function<void(Worker&, const std::vector<std::size_t>&)> work;
  // These two run in the parent. A lost item isn't tried again.
  std::function<void(std::size_t item, std::string_view text)> on_report;
  std::function<void(std::size_t item, std::string_view step, std::string_view cause)> on_lost;
  std::chrono::milliseconds timeout = std::chrono::minutes(1);  // for one step
  bool in_process = false;  // no child and no protection, for debuggers and profilers
};

// The calling process must have one thread, and must not have used the driver. Throws if the
// child fails outside a step.
void supervise(const Supervision& supervision);

// The child's side. Any thread may call it, but one step is open at a time.
class Worker {
 public:
  // A crash or a timeout between these two loses the item.
  void begin_step(std::size_t item, std::string_view step);
  void end_step();
  // Gives up the open step's item, and this process.
  [[noreturn]] void abandon(std::string_view cause);

  void report(std::size_t item, std::string_view text);
  void finish(std::size_t item);

 private:
  friend void supervise(const Supervision& supervision);
  Worker(const Supervision& supervision, int pipe) : supervision_(supervision), pipe_(pipe) {}
  void send(char kind, std::size_t item, std::string_view text);

  const Supervision& supervision_;
  int pipe_;  // -1 in process
  std::mutex mutex_;
};

}  // namespace kiln::tools
