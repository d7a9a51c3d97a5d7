#include "support/helpers.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <mutex>

#include "base/file.h"

namespace kiln::test {

Folder::Folder() {
  std::string name = fs::temp_directory_path() / "kiln тест 窯 XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) throw_file_error("make", name, errno);
  path_ = fs::canonical(name);
}

Folder::~Folder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

void Folder::write(const Files& files) const {
  for (const auto& [name, content] : files) {
    make_folders((path_ / name).parent_path());
    write_file(path_ / name, content, {.sync = false});
  }
}

std::string content_of(const fs::path& path) { return read_file(path, kGiB); }

Files files_in(const fs::path& folder) {
  Files files;
  for (const auto& entry : fs::recursive_directory_iterator(folder)) {
    if (entry.is_regular_file()) files[entry.path().lexically_relative(folder)] = content_of(entry);
  }
  return files;
}

std::string replaced(std::string text, std::string_view from, std::string_view to) {
  EXPECT_THAT(text, HasSubstr(std::string(from)));
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string error_from(ErrorCode code, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(to_string(error.code()), to_string(code)) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}

struct Logs::State {
  std::mutex mutex;
  std::vector<std::string> lines;
};

Logs::Logs(LogLevel level) : state_(std::make_shared<State>()) {
  set_log_level(level);
  set_log_callback([state = state_](LogLevel, std::string_view line) {
    const std::lock_guard lock(state->mutex);
    state->lines.emplace_back(line);
  });
}

Logs::~Logs() {
  set_log_callback({});
  set_log_level(LogLevel::kWarn);
}

std::vector<std::string> Logs::lines() const {
  const std::lock_guard lock(state_->mutex);
  return state_->lines;
}

ManagerOptions options_with(const fs::path& cache, std::vector<fs::path> packs, bool jit) {
  return {.debug = DebugMode::kOff,
          .cache_dir = cache,
          .cache_max = kGiB,
          .pack_path = std::move(packs),
          .jit = jit,
          .cache_path = std::vector<fs::path>()};
}

KernelPack storing(const std::string& value, const std::string& prefix, Source rest) {
  rest.text = fmt::format("{}\n__global__ void k(int* out) {{ *out = {}; }}\n", prefix, value);
  return KernelPack::from_source(std::move(rest), {{.name = "k"}});
}

std::string ptx(std::string_view target, std::string_view version) {
  return fmt::format(
      "// A comment {{\n.version {}\n.target {}\n.address_size 64\n"
      ".visible .entry k(.param .u64 .ptr .align 8 out, .param .u32 n)\n{{\n  ret;\n}}\n",
      version, target);
}

#ifdef __SANITIZE_ADDRESS__
// GCC's ASan doesn't guard its allocator at a fork, so the child hangs if another thread was in it.
// The wait has a limit, since some tests fork beside a busy thread on purpose.
static void let_other_threads_sleep() {
  const auto is_busy = [](const fs::directory_entry& task) {
    std::string status;
    std::getline(std::ifstream(task.path() / "stat"), status);
    return task.path().filename() != std::to_string(::gettid()) && !status.empty() &&
           status.find(") S ") == std::string::npos;
  };
  for (int i = 0; i < 200; ++i) {
    if (std::ranges::none_of(fs::directory_iterator("/proc/self/task"), is_busy)) return;
    ::usleep(1000);
  }
}
#endif

pid_t spawn(const std::function<int()>& body) {
#ifdef __SANITIZE_ADDRESS__
  let_other_threads_sleep();
#endif
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child < 0) throw std::system_error(errno, std::generic_category());
  if (child > 0) return child;
  ::alarm(300);
  int status = 100;
  try {
    status = body();
  } catch (const std::exception& error) {
    fmt::print(stderr, "in the child: {}\n", error.what());
  }
  std::fflush(nullptr);
  ::_exit(status);
}

int wait_for(pid_t child) {
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

Outcome execute(const std::vector<std::string>& words) {
  const Folder folder;
  const fs::path log = folder / "output";
  const int status = wait_for(spawn([&] {
    const Descriptor file(::open(log.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600));
    ::dup2(file.get(), STDOUT_FILENO);
    ::dup2(file.get(), STDERR_FILENO);
    std::vector<char*> argv;
    for (const std::string& word : words) {
      char* text = const_cast<char*>(word.c_str());
      if (argv.empty() && word.find('=') < word.find('/')) {
        ::putenv(text);
      } else {
        argv.push_back(text);
      }
    }
    argv.push_back(nullptr);
    ::execvp(argv[0], argv.data());
    return 127;
  }));
  return {status, content_of(log)};
}

fs::path sibling(std::string_view name) {
  return fs::canonical("/proc/self/exe").replace_filename(name);
}

}  // namespace kiln::test
