#pragma once

#include <filesystem>
#include <mutex>
#include <set>

#include "pytorch/builder.h"
#include "pytorch/layers.h"
#include "pytorch/report.h"

namespace kiln::pytorch {

// The sizes that a thread's calls would have run on Kiln. While one is set, a call that PyTorch can
// run only starts its compile.
using Collection = std::set<std::shared_ptr<Size>>;

// Decides for each call whether Kiln runs it, and with which plan. Thread-safe.
class Router {
 public:
  // The process's own, made at its first use and never destroyed.
  static Router& get();
  // Ends the background work, if there is any. For when the process exits.
  static void shut_down();

  // For these four the call's device must be current. False leaves the call to PyTorch.
  bool run(Call& call);
  // Starts to compile for a call that is sure to come, or for any of its sizes.
  void prepare(const Call& call, bool sizes_vary);
  // Why Kiln would have to be timed against PyTorch before it took the call, or nothing.
  [[nodiscard]] std::string doubt_about(const Call& call);
  // The cost model's time for it.
  [[nodiscard]] double estimate_us(const Call& call);
  // Notes a call that Kiln can't state. `why` is a literal.
  void refuse(conv::Pass pass, const conv::Tensor& weight, std::string_view why);

  // Null ends it.
  static void collect_on_this_thread(std::shared_ptr<Collection> collection);
  // Throws the first error that kept one of them from Kiln.
  void check(const Collection& collection);

  // Brings the background work on, and says whether it is all done and loaded.
  bool settle();
  [[nodiscard]] std::vector<ReportRow> report();
  void export_pack(const std::filesystem::path& folder);

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Visit;

  Router(const KernelManager& manager, std::string pytorch);

  bool run(Call& call, Visit& visit);
  void request(const Call& call, Size& size, bool ahead);
  bool find_workspace(Size& size, const Slot& slot, const std::shared_ptr<const Choice>& choice,
                      bool waits, Lock& lock);
  static std::shared_ptr<Race> due_race(Slot& slot);
  void conclude(Slot& slot, const Race& race, const std::vector<double>& times);
  bool settle(const std::shared_ptr<Slot>& slot);

  KernelManager manager_;
  const Chooser chooser_;

  // Guards the rest, and every Layer, Size and Slot. Never held while planning, compiling, waiting
  // or calling PyTorch.
  std::mutex mutex_;
  LayerTable table_;
  Builder builder_;
  Refusals refusals_;
};

}  // namespace kiln::pytorch
