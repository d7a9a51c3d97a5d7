#include <algorithm>
#include <array>
#include <deque>

#include "base/fail.h"
#include "base/text.h"
#include "store/include_scan.h"
#include "store/source_unit.h"

namespace kiln {
namespace fs = std::filesystem;
namespace {

constexpr std::uint64_t kMaxSnapshotBytes = 256 * kMiB;

// NVRTC looks for a quoted name beside the file that includes it. Every file is given to it under
// this folder, which doesn't exist, so that it never looks in the working directory.
constexpr std::string_view kNowhere = "@kiln/";

// NVRTC has no standard library; libcu++ has these.
constexpr std::array<std::string_view, 20> kStandardHeaders = {"array",
                                                               "bit",
                                                               "cassert",
                                                               "cfloat",
                                                               "climits",
                                                               "cmath",
                                                               "complex",
                                                               "concepts",
                                                               "cstddef",
                                                               "cstdint",
                                                               "cstdlib",
                                                               "functional",
                                                               "initializer_list",
                                                               "limits",
                                                               "optional",
                                                               "ratio",
                                                               "span",
                                                               "tuple",
                                                               "type_traits",
                                                               "utility"};

// libcu++'s stand-in for a standard header: "cstdint" for <cstdint> and for <stdint.h>.
std::optional<std::string> standard_header(const std::string& name) {
  std::string wanted = name.ends_with(".h") ? "c" + name.substr(0, name.size() - 2) : name;
  if (std::ranges::find(kStandardHeaders, wanted) == kStandardHeaders.end()) return std::nullopt;
  return wanted;
}

std::string string_literal(std::string_view text) {
  std::string literal = "\"";
  for (const char c : printable(text)) {
    if (c == '"' || c == '\\') literal += '\\';
    literal += c;
  }
  return literal + '"';
}

bool leaves_folder(std::string_view name) {
  return name.starts_with('/') || name.find("../") != std::string_view::npos;
}

// Whether a macro could help to spell a path outside the include folders.
bool may_leave_folders(std::string_view body) {
  if (body.find("../") != std::string_view::npos) return true;
  for (std::size_t at = 0; (at = body.find('/', at)) != std::string_view::npos; ++at) {
    if (at > 0 && is_identifier_char(body[at - 1])) continue;
    const auto* end = std::find_if_not(body.begin() + at + 1, body.end(), is_identifier_char);
    const std::string_view top(body.begin() + at, end);
    std::error_code ignored;
    if (top.size() > 1 && fs::exists(top, ignored)) return true;
  }
  return false;
}

}  // namespace

// NVRTC finds a header in memory only by the exact spelling of its #include, and chokes on a
// byte-order mark in one on disk. So includes are resolved here, and rewritten to unique names.
class SnapshotBuilder {
 public:
  SnapshotBuilder(const SourceUnit& unit, const SourceUnit::Keep& keep)
      : unit_(unit), keep_(keep) {}

  Snapshot build() {
    const File main{unit_.files_.get(), unit_.text_ ? "" : unit_.path_, unit_.path_};
    std::string prologue;
    for (const std::string& name : unit_.pre_includes_) {
      prologue += "#" + rewrite({.name = name, .quoted = true}, main) + "\n";
    }
    result_.name = std::string(kNowhere) + printable(fs::path(unit_.path_).filename().native());
    result_.text = prologue + translate(unit_.text_ ? *unit_.text_ : read(main), main);
    translate_headers();
    if (!computed_in_.empty()) offer_every_file();
    check_options();

    result_.key.source = Digest::of(result_.text);
    Hasher headers;
    for (const auto& [name, text] : result_.headers) headers.add(name).add(text);
    result_.key.headers = headers.finish();
    result_.key.toolkit_headers.assign(external_.begin(), external_.end());
    return std::move(result_);
  }

 private:
  struct File {
    const PackFiles* files = nullptr;
    std::string path;
    std::string shown;            // in messages and __FILE__: relative to its include folder
    std::size_t next_folder = 0;  // where #include_next goes on
    bool offered = false;         // nothing is known to include it
  };

  std::string read(const File& file) {
    std::string text = file.files->read_text(file.path);
    bytes_ += text.size();
    if (bytes_ > kMaxSnapshotBytes) {
      fail(ErrorCode::kUnsupported, "{} and its headers are larger than the limit of {}",
           unit_.path_, format_bytes(kMaxSnapshotBytes));
    }
    if (file.files == unit_.files_.get()) result_.pack_paths.insert(file.path);
    return text;
  }

  std::optional<File> probe(const PackFiles* files, const std::string& path, std::string shown,
                            std::size_t next_folder) {
    result_.key.read_disk |= files->on_disk();
    const auto plain = confined_path("./" + path);
    if (!plain || !files->has(*plain)) return std::nullopt;
    return File{files, *plain, fs::path(std::move(shown)).lexically_normal(), next_folder};
  }

  std::optional<File> find(const IncludeUse& use, const File& from) {
    const std::string& name = use.name;
    if (use.quoted && !use.next && !from.path.empty() && !name.starts_with('/')) {
      const std::string sibling = "/../" + name;
      if (auto file =
              probe(from.files, from.path + sibling, from.shown + sibling, from.next_folder)) {
        return file;
      }
    }
    // The name of a header given in memory may be any text.
    if (unit_.text_ && !use.next && unit_.files_->has(name)) {
      return File{unit_.files_.get(), name, name, 1};
    }
    if (name.starts_with('/'))
      return unit_.disk_ ? probe(unit_.disk_.get(), name, name, 0) : std::nullopt;
    for (std::size_t i = use.next ? from.next_folder : 0; i < unit_.folders_.size(); ++i) {
      const auto& [files, folder] = unit_.folders_[i];
      if (auto file = probe(files.get(), fmt::format("{}/{}", folder, name), name, i + 1)) {
        return file;
      }
    }
    return std::nullopt;
  }

  // The name under which the compiler gets `file`.
  const std::string& enlist(const File& file) {
    const auto [entry, added] = names_.try_emplace({file.files, file.path});
    if (added) {
      entry->second = fmt::format("{}{}", kNowhere, names_.size());
      unread_.push_back(file);
    }
    return entry->second;
  }

  // What stands for `use`, after the '#' if it is a directive.
  std::string rewrite(const IncludeUse& use, const File& from) {
    if (const auto file = find(use, from)) {
      const std::string& name = enlist(*file);
      return use.test ? "1" : fmt::format("include <{}>", name);
    }
    if (leaves_folder(use.name)) {
      const char* why =
          unit_.disk_ ? "cannot open source file" : "this path leaves the pack, or is missing:";
      return use.test ? "0" : fmt::format("error {} {}", why, string_literal(use.name));
    }
    if (use.name == "stdio.h" || use.name == "cstdio") {  // printf is built in
      return use.test ? "1" : "";
    }
    if (const auto standard = standard_header(use.name)) {
      const std::string name = fmt::format("{}{}", kNowhere, use.name);
      external_.insert("cuda/std/" + *standard);
      result_.headers[name] = fmt::format(
          "#include <cuda/std/{}>\nnamespace cuda {{ namespace std {{}} }}\n"
          "namespace std {{ using namespace ::cuda::std; }}\n",
          *standard);
      return use.test ? "1" : fmt::format("include <{}>", name);
    }
    external_.insert(use.name);
    return use.test ? fmt::format("__has_include(<{}>)", use.name)
                    : fmt::format("include <{}>", use.name);
  }

  std::string translate(std::string_view text, const File& file) {
    IncludeScan scan = scan_includes(text);
    if (scan.computed) computed_in_.push_back(file);
    if (scan.reads_clock) result_.key.unkeyable = file.shown + " uses the date or time";
    std::ranges::move(scan.macros, std::back_inserter(macros_));

    std::string shown = file.shown;
    if (keep_) shown = file.files->on_disk() ? file.files->describe(file.path) : keep_(shown, text);
    std::string out = fmt::format("#line 1 {}\n", string_literal(shown));
    std::size_t done = 0;
    for (const IncludeUse& use : scan.uses) {
      out += text.substr(done, use.begin - done);
      out += rewrite(use, file);
      for (const char c : text.substr(use.begin, use.end - use.begin)) {
        if (c == '\n') out += "\\\n";  // so that lines keep their numbers
      }
      done = use.end;
    }
    return out.append(text.substr(done)).append("\n");
  }

  void translate_headers() {
    for (; !unread_.empty(); unread_.pop_front()) {
      const File& file = unread_.front();
      std::string& text = result_.headers[enlist(file)];
      try {
        text = translate(read(file), file);
      } catch (const Error& error) {
        if (!file.offered || error.code() == ErrorCode::kUnsupported) throw;
        text = fmt::format("#error cannot read {} as text\n", string_literal(file.shown));
      }
    }
  }

  // A macro could name any file, so each is offered under every name that could reach it.
  void offer_every_file() {
    const auto offer = [&](const std::string& name, const File& from) {
      if (result_.headers.contains(name)) return;
      if (auto file = find({.name = name, .quoted = true}, from)) {
        file->offered = true;
        result_.headers[name] = fmt::format("#include <{}>\n", enlist(*file));
      }
    };
    const auto offer_folder = [&](const PackFiles& files, const std::string& path,
                                  const File& from) {
      for (const std::string& name : files.text_files(path)) offer(name, from);
    };
    const File first = computed_in_.front();
    for (const auto& [files, path] : unit_.folders_) offer_folder(*files, path, first);
    translate_headers();
    // Indexed, since reading more files lengthens both lists.
    for (std::size_t done = 0; done < computed_in_.size();) {
      const File from = computed_in_[done++];
      offer_folder(*from.files, confined_path(from.path + "/..").value_or(""), from);
      for (const std::string& name : quoted_in_macros()) offer(name, from);
      translate_headers();
    }
    external_.insert("cuda_fp16.h");  // the macro may name any of the toolkit's headers, too
    if (std::ranges::any_of(macros_, may_leave_folders) ||
        std::ranges::any_of(unit_.options_, may_leave_folders)) {
      result_.key.unkeyable = "a macro may name a header outside the include folders";
    }
  }

  // Spellings such as "./a.h" and "../b.h", which no listing gives.
  [[nodiscard]] std::set<std::string> quoted_in_macros() const {
    std::set<std::string> names;
    for (const auto* bodies : {&macros_, &unit_.options_}) {
      for (const std::string& body : *bodies) {
        const std::size_t open = body.find('"') + 1;
        if (open > 0) names.insert(body.substr(open, body.find('"', open) - open));
      }
    }
    return names;
  }

  void check_options() {
    for (const std::string& option : unit_.options_) {
      const auto has = [&](const char* part) { return option.find(part) != std::string::npos; };
      if (has("-pch") || has("options-file") || has("-optf") || has("__TIME") || has("__DATE__")) {
        result_.key.unkeyable = "the option " + quote(option) + " depends on files or the clock";
      }
    }
  }

  const SourceUnit& unit_;
  const SourceUnit::Keep& keep_;
  Snapshot result_;
  std::map<std::pair<const PackFiles*, std::string>, std::string> names_;
  std::deque<File> unread_;
  std::vector<File> computed_in_;
  std::vector<std::string> macros_;
  std::set<std::string> external_;
  std::uint64_t bytes_ = 0;
};

Snapshot SourceUnit::snapshot(const Keep& keep) const {
  return SnapshotBuilder(*this, keep).build();
}

}  // namespace kiln
