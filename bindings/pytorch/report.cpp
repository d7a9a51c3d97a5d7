#include "pytorch/report.h"

#include <fmt/format.h>

#include "pytorch/layers.h"

namespace kiln::pytorch {
namespace {

// Past this many entries, further filters are counted together.
constexpr std::size_t kMaxRefusals = 256;

std::string first_line(std::string_view text) {
  return std::string(text.substr(0, text.find('\n')));
}

std::string reason(const Slot& slot) {
  const Choice& choice = *slot.choice;
  std::string chosen = slot.spec.deterministic ? "deterministic mode"
                       : choice.tuned          ? "tuned"
                                               : "chosen by the cost model";
  if (choice.verdict == Verdict::kTrusted) return chosen;
  if (!slot.contested) return chosen + "; forced";
  switch (choice.verdict) {
    case Verdict::kFaster: return chosen + "; timed faster than PyTorch's";
    case Verdict::kSlower: return "PyTorch's was timed faster";
    case Verdict::kUntimeable: return "the two couldn't be timed, and " + choice.doubt;
    default:
      return (slot.spec.deterministic ? "deterministic mode times nothing, and "
                                      : "not yet timed, and ") +
             choice.doubt;
  }
}

}  // namespace

ReportRow row_for(const Slot& slot) {
  const conv::Problem& problem = slot.spec.problem;
  ReportRow row{.layer = describe_layer(problem),
                .pass = std::string(to_string(problem.pass)),
                .input = slot.spec.runtime_shapes && !slot.spec.deterministic
                             ? "other sizes"
                             : to_string(source_of(problem).shape),
                .kiln_calls = slot.kiln_calls,
                .pytorch_calls = slot.pytorch_calls};
  if (slot.choice) row.kernel = slot.choice->plan.name();
  if (slot.failure) {
    row.why = first_line(slot.failure->what());
  } else if (!slot.choice || (slot.queued && !slot.compiled && row.kiln_calls == 0)) {
    row.why = "Kiln's kernel is compiling";
  } else {
    row.on_kiln = allows_kiln(slot.choice->verdict) || !slot.contested;
    row.why = reason(slot);
  }
  return row;
}

void Refusals::add(conv::Pass pass, const conv::Tensor& weight, std::string_view why) {
  const auto count = [&](DataType type, const Dims& shape) {
    const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
      return entry.pass == pass && entry.type == type && entry.weight == shape && entry.why == why;
    });
    if (found != entries_.end()) ++found->calls;
    return found != entries_.end();
  };
  if (count(weight.type, weight.shape)) return;
  const conv::Tensor listed = entries_.size() < kMaxRefusals ? weight : conv::Tensor{};
  if (!count(listed.type, listed.shape))
    entries_.push_back({pass, listed.type, listed.shape, why, 1});
}

void Refusals::append_to(std::vector<ReportRow>& rows) const {
  for (const auto& [pass, type, weight, why, calls] : entries_) {
    rows.push_back({.layer = weight.empty()
                                 ? "other"
                                 : fmt::format("{} {}", to_string(type), to_string(weight)),
                    .pass = std::string(to_string(pass)),
                    .input = "any",
                    .pytorch_calls = calls,
                    .why = std::string(why)});
  }
}

}  // namespace kiln::pytorch
