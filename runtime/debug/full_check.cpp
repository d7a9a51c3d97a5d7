#include "debug/full_check.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "base/number.h"
#include "base/text.h"
#include "binary/image.h"
#include "debug/shadow.h"
#include "kiln/log.h"

namespace kiln::debug {
namespace {

using Finding = std::optional<std::string>;

// The host keeps three bytes for each of these.
constexpr std::uint64_t kMostCheckedBytes = 1ULL << 30;

class FullCheck {
 public:
  FullCheck(Program& program, const Launch& launch, std::span<const Footprint> footprints,
            Stream stream);

  Finding run(const Runner& runner);

 private:
  void run_once(const Runner& runner, Shadow::Poison poison);
  [[nodiscard]] Finding stray_write() const;
  // Whether each element of each output still holds poison, in the order of for_each_element.
  [[nodiscard]] std::vector<bool> poisoned_elements() const;
  [[nodiscard]] Finding unwritten(const std::vector<bool>& poisoned, bool nans_only) const;
  [[nodiscard]] Finding new_non_finite() const;
  [[nodiscard]] bool inputs_were_finite() const;
  [[nodiscard]] bool can_run_twice() const;
  void copy_back() const;

  [[nodiscard]] bool is_moved(std::size_t buffer, Role role) const {
    return shadow_of_[buffer] != nullptr && launch_.buffers[buffer].role == role;
  }
  [[nodiscard]] bool is_in_place(std::size_t buffer) const {
    const Footprint& print = footprints_[buffer];
    const bool unused = print.sized ? print.empty() : !launch_.addresses[buffer];
    return shadow_of_[buffer] == nullptr && !unused;
  }
  // "y[1000]", counting elements of memory from the buffer's address.
  [[nodiscard]] std::string element_name(std::size_t buffer, std::uint64_t address) const;

  template <class Visit>
  void for_each_element(std::size_t buffer, const Visit& visit) const {
    const Footprint& print = footprints_[buffer];
    const std::size_t size = size_of(launch_.buffers[buffer].type);
    print.for_each_start(print.axes.size(), [&](std::uint64_t start) {
      for (std::uint64_t at = start; at < start + print.run; at += size) visit(at);
    });
  }

  Program& program_;
  const Launch& launch_;
  std::span<const Footprint> footprints_;
  Stream stream_;
  std::vector<Shadow> shadows_;
  std::vector<const Shadow*> shadow_of_;  // for each buffer; null if it stays in place
  std::vector<DevicePtr> addresses_;
};

FullCheck::FullCheck(Program& program, const Launch& launch, std::span<const Footprint> footprints,
                     Stream stream)
    : program_(program),
      launch_(launch),
      footprints_(footprints),
      stream_(stream),
      shadow_of_(footprints.size()),
      addresses_(launch.addresses.begin(), launch.addresses.end()) {
  std::uint64_t budget = kMostCheckedBytes;
  for (const Region& region : merge_footprints(footprints)) {
    const auto leave = [&](LogLevel level, std::string_view why) {
      log(level, fmt::format("the contents of '{}' of {} go unchecked: {}",
                             launch.buffers[region.buffers.front()].name, program.label(), why));
    };
    if (!region.sized) {
      leave(LogLevel::kDebug, "its size, or that of a buffer that may overlap it, is unknown");
    } else if (region.size() > budget) {
      leave(LogLevel::kWarn,
            "the launch's buffers span more than " + format_bytes(kMostCheckedBytes));
    } else {
      try {
        shadows_.emplace_back(launch, footprints, region, shadows_.size(), stream);
        budget -= region.size();
      } catch (const Error& error) {
        if (error.code() != ErrorCode::kOutOfMemory) throw;
        leave(LogLevel::kWarn, error.what());
      }
    }
  }
  for (const Shadow& shadow : shadows_) {
    for (const std::size_t buffer : shadow.region().buffers) {
      shadow_of_[buffer] = &shadow;
      addresses_[buffer] = shadow.relocated(addresses_[buffer]);
    }
  }
}

Finding FullCheck::run(const Runner& runner) {
  run_once(runner, Shadow::Poison::kFirst);
  if (auto finding = stray_write()) return finding;

  std::vector<bool> poisoned = poisoned_elements();
  if (std::ranges::find(poisoned, true) != poisoned.end()) {
    // A kernel may write the very value of the poison, but not that of two in turn. Failing a
    // second run, only a NaN that no input could have supplied is proof.
    const bool twice = can_run_twice();
    if (twice) {
      run_once(runner, Shadow::Poison::kSecond);
      const std::vector<bool> again = poisoned_elements();
      for (std::size_t i = 0; i < poisoned.size(); ++i) poisoned[i] = poisoned[i] && again[i];
    }
    if (twice || inputs_were_finite()) {
      if (auto finding = unwritten(poisoned, !twice)) return finding;
    }
  }
  copy_back();
  Finding finding = new_non_finite();
  return finding && inputs_were_finite() ? finding : std::nullopt;
}

void FullCheck::run_once(const Runner& runner, Shadow::Poison poison) {
  for (Shadow& shadow : shadows_) shadow.upload(poison);
  runner(addresses_);
  for (Shadow& shadow : shadows_) shadow.download();
}

std::string FullCheck::element_name(std::size_t buffer, std::uint64_t address) const {
  const auto offset = static_cast<std::int64_t>(address - launch_.addresses[buffer].address());
  const int shift = std::countr_zero(size_of(launch_.buffers[buffer].type));
  return fmt::format("{}[{}]", launch_.buffers[buffer].name, offset >> shift);
}

Finding FullCheck::stray_write() const {
  for (const Shadow& shadow : shadows_) {
    const auto stray = shadow.stray_write();
    if (!stray) continue;
    // Blame the nearest buffer, and among equals one whose role fits the fault.
    const std::size_t buffer = std::ranges::min(shadow.region().buffers, {}, [&](std::size_t i) {
      const std::uint64_t nearest =
          std::clamp(stray->address, footprints_[i].begin, footprints_[i].end - 1);
      return std::pair(std::max(nearest, stray->address) - std::min(nearest, stray->address),
                       (launch_.buffers[i].role == Role::kInput) != stray->in_input);
    });
    const std::string element = element_name(buffer, stray->address);
    if (stray->in_input) return fmt::format("it changed {}, which is an input", element);
    const Footprint& print = footprints_[buffer];
    const std::string_view where = stray->address >= print.end    ? "past the end"
                                   : stray->address < print.begin ? "before the start"
                                                                  : "between the elements";
    return fmt::format("it wrote {}, {} of '{}'", element, where, launch_.buffers[buffer].name);
  }
  return std::nullopt;
}

std::vector<bool> FullCheck::poisoned_elements() const {
  std::vector<bool> poisoned;
  for (std::size_t buffer = 0; buffer < shadow_of_.size(); ++buffer) {
    if (!is_moved(buffer, Role::kOutput)) continue;
    const std::size_t size = size_of(launch_.buffers[buffer].type);
    for_each_element(buffer, [&](std::uint64_t at) {
      poisoned.push_back(shadow_of_[buffer]->still_poisoned(at, size));
    });
  }
  return poisoned;
}

Finding FullCheck::unwritten(const std::vector<bool>& poisoned, bool nans_only) const {
  std::size_t next = 0;
  for (std::size_t buffer = 0; buffer < shadow_of_.size(); ++buffer) {
    if (!is_moved(buffer, Role::kOutput)) continue;
    std::uint64_t count = 0;
    std::uint64_t first = 0;
    for_each_element(buffer, [&](std::uint64_t at) {
      if (poisoned[next++] && count++ == 0) first = at;
    });
    const BufferView& view = launch_.buffers[buffer];
    if (count == 0 || (nans_only && !Shadow::poison_is_nan(view.type))) continue;
    return fmt::format("it never wrote {} of the {} elements of output '{}', the first being {}",
                       count, view.shape.product(), view.name, element_name(buffer, first));
  }
  return std::nullopt;
}

Finding FullCheck::new_non_finite() const {
  Finding finding;
  for (std::size_t buffer = 0; buffer < shadow_of_.size(); ++buffer) {
    const DataType type = launch_.buffers[buffer].type;
    const bool is_result = is_moved(buffer, Role::kOutput) || is_moved(buffer, Role::kInout);
    if (!is_result || !is_floating(type)) continue;
    for_each_element(buffer, [&](std::uint64_t at) {
      const std::uint64_t bits = load_number(shadow_of_[buffer]->after(at), type);
      if (finding || is_finite(bits, type)) return;
      finding = fmt::format("it wrote {} to {}, though every input was finite",
                            format_number(bits, type), element_name(buffer, at));
    });
  }
  return finding;
}

// False also where it can't be known.
bool FullCheck::inputs_were_finite() const {
  bool finite = true;
  for (std::size_t buffer = 0; buffer < shadow_of_.size(); ++buffer) {
    const BufferView& view = launch_.buffers[buffer];
    const Shadow* shadow = shadow_of_[buffer];
    if (view.role == Role::kOutput) continue;
    if (is_in_place(buffer)) return false;
    if (shadow == nullptr) continue;
    if (view.role == Role::kWorkspace) {
      // One that changed is scratch. One that didn't may bring an earlier kernel's results.
      const Footprint& print = footprints_[buffer];
      const std::size_t bytes = print.end - print.begin;
      if (std::memcmp(shadow->before(print.begin), shadow->after(print.begin), bytes) != 0)
        continue;
      if (size_of(view.type) == 1 && !is_floating(view.type)) return false;
    }
    if (!is_floating(view.type)) continue;
    for_each_element(buffer, [&](std::uint64_t at) {
      finite = finite && is_finite(load_number(shadow->before(at), view.type), view.type);
    });
  }
  const auto& params = program_.spec().params;
  for (std::size_t i = 0; params && i < params->size(); ++i) {
    const Param& param = (*params)[i];
    if (param.kind != Param::Kind::kScalar) continue;
    finite = finite && is_finite(load_number(launch_.arguments[i].data, param.type), param.type);
  }
  return finite;
}

// Only if the first run left no trace: in memory that stayed in place, or in __device__ variables.
bool FullCheck::can_run_twice() const {
  for (std::size_t buffer = 0; buffer < shadow_of_.size(); ++buffer) {
    if (is_in_place(buffer) && launch_.buffers[buffer].role != Role::kInput) return false;
  }
  const CompiledKernel code =
      program_.code(driver::device_of(stream_, program_.device()).info.arch);
  return image_format(*code.image) == ImageFormat::kCubin &&
         code.image->find(".nv.global") == std::string::npos;
}

void FullCheck::copy_back() const {
  for (std::size_t buffer = 0; buffer < shadow_of_.size(); ++buffer) {
    if (shadow_of_[buffer] == nullptr || launch_.buffers[buffer].role == Role::kInput) continue;
    shadow_of_[buffer]->copy_back(footprints_[buffer]);
  }
  synchronize(stream_);
}

}  // namespace

std::optional<std::string> run_with_full_checks(Program& program, const Launch& launch,
                                                std::span<const Footprint> footprints,
                                                Stream stream, const Runner& run) {
  return FullCheck(program, launch, footprints, stream).run(run);
}

}  // namespace kiln::debug
