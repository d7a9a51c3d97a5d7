#include "pytorch/router.h"

#include <pthread.h>

#include <cmath>

#include "kiln/log.h"
#include "kiln/memory.h"
#include "pytorch/race.h"
#include "pytorch/route.h"

namespace kiln::pytorch {
namespace {

constinit std::atomic<Router*> instance = nullptr;
thread_local std::shared_ptr<Collection> collecting;

// Whether the caller must hear of an error, where otherwise PyTorch would run the call.
bool must_raise(const Call& call, ErrorCode code) {
  // PyTorch's kernel gives other bits, and whether memory runs out depends on what ran before.
  if (call.switches.deterministic && code == ErrorCode::kOutOfMemory) return true;
  return call.demand == Demand::kRequired || code == ErrorCode::kKernelFailed ||
         code == ErrorCode::kAlreadyBroken;
}

// A hot size stays on its layer's general plan until its own is ready.
const std::shared_ptr<Slot>& serving_slot(const Size& size, bool capturing) {
  const bool own = size.own && (size.own->compiled || capturing || !size.general);
  return own ? size.own : size.general;
}

}  // namespace

// How far a call has come, for when it turns back.
struct Router::Visit {
  std::shared_ptr<Size> size;
  std::shared_ptr<Slot> slot;
};

Router::Router(const KernelManager& manager, std::string pytorch)
    : manager_(manager.share()),
      chooser_(manager_, std::move(pytorch)),
      builder_(mutex_, chooser_) {}

Router& Router::get() {
  Router* known = instance.load(std::memory_order_acquire);
  if (known != nullptr) return *known;
  // A child has none of its parent's threads, and may find the mutex taken, so it starts afresh.
  [[maybe_unused]] static const int kHandlers =
      pthread_atfork(Builder::pause_for_fork, Builder::pause_for_fork, [] { instance = nullptr; });
  std::unique_ptr<Router> made(new Router(host().manager(), host().version));
  return instance.compare_exchange_strong(known, made.get()) ? *made.release() : *known;
}

void Router::shut_down() {
  if (Router* router = instance) router->builder_.stop();
}

bool Router::run(Call& call) {
  Visit visit;
  std::optional<Error> failure;
  try {
    if (run(call, visit)) {
      ++visit.slot->kiln_calls;
      return true;
    }
  } catch (const Error& error) {
    if (must_raise(call, error.code())) throw;
    log(LogLevel::kInfo, std::string("a convolution goes to PyTorch: ") + error.what());
    // PyTorch's allocator may have room next time, but the driver's refusal stands.
    if (error.code() != ErrorCode::kOutOfMemory || error.driver_result()) failure = error;
  }
  if (collecting) return false;
  const Lock lock(mutex_);
  if (!visit.slot) {
    refusals_.add(call.problem.pass, call.problem.w,
                  visit.size ? "the process has too many different layers"
                             : "Kiln can't use this GPU or its driver");
    return false;
  }
  if (failure) visit.slot->failure = failure;
  visit.size->ran_on_pytorch = true;
  ++visit.slot->pytorch_calls;
  return false;
}

bool Router::run(Call& call, Visit& visit) {
  Stream stream = call.device.stream();
  const bool capturing = is_capturing(stream);
  const DeviceInfo& gpu = manager_.device(stream);
  const bool deterministic = call.switches.deterministic;
  const bool forced = call.demand >= Demand::kForced;
  // With compiling off, there is only a pack to wait for.
  const bool waits = forced || deterministic || capturing || !*manager_.options().jit;

  Lock lock(mutex_);
  visit.size = table_.visit(call, gpu, capturing, waits);
  Size& size = *visit.size;
  visit.slot = serving_slot(size, capturing);
  if (!visit.slot) return false;
  Slot& slot = *visit.slot;
  slot.contested |= !forced;
  request(call, size, collecting != nullptr);
  if (collecting) {
    collecting->insert(visit.size);
    if (call.demand != Demand::kRequired) return false;
  }
  if (slot.failure && call.demand != Demand::kRequired) return false;
  if (!slot.compiled && !waits) return false;
  if (!slot.compiled) builder_.hurry();
  if (!slot.choice) {
    lock.unlock();
    auto made = std::make_shared<const Choice>(chooser_.choose(slot.spec));
    lock.lock();
    if (!slot.choice) slot.choice = std::move(made);
  }

  const std::shared_ptr<const Choice> choice = slot.choice;
  // cuDNN can't set itself up during a capture.
  const bool on_kiln = forced || allows_kiln(choice->verdict) ||
                       (capturing && !deterministic && !size.ran_on_pytorch);
  const std::shared_ptr<Race> race = capturing ? nullptr : due_race(slot);
  const bool is_new = size.ready != choice;
  if ((!on_kiln && !race) || !find_workspace(size, slot, choice, waits, lock)) return false;
  const std::size_t workspace = size.workspace;
  const bool resized = visit.slot == size.general;
  lock.unlock();

  if (is_new) manager_.trim(stream);  // the builder may not
  if (race) {
    if (const auto times = race->step(call, stream)) conclude(slot, *race, *times);
  }
  if (!on_kiln) return false;
  const std::optional<conv::Sizes> sizes =
      resized ? std::optional(sizes_of(call.problem)) : std::nullopt;
  call.execute(choice->plan, sizes ? &*sizes : nullptr, workspace, stream);
  return true;
}

void Router::prepare(const Call& call, bool sizes_vary) {
  const DeviceInfo& gpu = manager_.device(call.device.stream());
  const Lock lock(mutex_);
  request(call, *table_.expect(call, gpu, sizes_vary), true);
}

std::string Router::doubt_about(const Call& call) {
  return Chooser::doubt({call.problem, manager_.device(call.device.stream())});
}

double Router::estimate_us(const Call& call) {
  return Chooser::estimate_us({call.problem, manager_.device(call.device.stream())});
}

// Puts what the size still lacks in the builder's queues.
void Router::request(const Call& call, Size& size, bool ahead) {
  // These wait for their kernels, and could come without number.
  if ((call.switches.deterministic || size.layer == nullptr) && !ahead) return;
  builder_.compile(size.general);
  builder_.compile(size.own);
  const ManagerOptions& options = manager_.options();
  if ((call.switches.benchmark || *options.tune) && *options.jit && size.own &&
      !size.own->spec.runtime_shapes)
    builder_.tune(size.own);
}

// False if this size needs a kernel that is still compiling. A plan with run-time shapes has
// another for odd sizes, such as an image one pixel wide.
bool Router::find_workspace(Size& size, const Slot& slot,
                            const std::shared_ptr<const Choice>& choice, bool waits, Lock& lock) {
  if (size.ready == choice) return true;
  const bool resized = &slot == size.general.get();
  lock.unlock();
  const conv::Sizes sizes = sizes_of(size.problem);
  const conv::Plan& plan = choice->plan;
  bool ready = plan.ready(resized ? &sizes : nullptr);
  for (; !ready && waits; ready = plan.ready(resized ? &sizes : nullptr))
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  const std::size_t workspace = resized ? plan.workspace_size(sizes) : plan.workspace_size();
  lock.lock();
  if (!ready) return false;
  size.ready = choice;
  size.workspace = workspace;
  return true;
}

std::shared_ptr<Race> Router::due_race(Slot& slot) {
  if (!slot.race && slot.contested && slot.compiled && !slot.spec.deterministic &&
      slot.choice->verdict == Verdict::kUntimed) {
    slot.race =
        std::make_shared<Race>(std::vector{slot.choice->plan}, true, slot.choice->estimated_us);
  }
  return slot.race;
}

void Router::conclude(Slot& slot, const Race& race, const std::vector<double>& times) {
  Lock lock(mutex_);
  if (slot.race.get() != &race) return;  // tuning has overtaken it
  Choice choice = *slot.choice;
  lock.unlock();
  const auto best = std::ranges::min_element(times);
  if (!race.is_against_pytorch()) {
    if (std::isfinite(*best))
      choice = chooser_.after_tuning(slot.spec, choice, race.plans()[best - times.begin()], *best);
  } else if (std::isfinite(times[0] + times[1])) {
    PlanSpec timed = slot.spec;
    timed.benchmark = race.ran_in_benchmark_mode();
    choice = chooser_.after_timing(timed, choice, times[0], times[1]);
  } else {
    choice.verdict = Verdict::kUntimeable;
  }
  lock.lock();
  slot.choice = std::make_shared<const Choice>(std::move(choice));
  if (slot.race.get() == &race) slot.race.reset();
}

void Router::refuse(conv::Pass pass, const conv::Tensor& weight, std::string_view why) {
  const Lock lock(mutex_);
  refusals_.add(pass, weight, why);
}

void Router::collect_on_this_thread(std::shared_ptr<Collection> collection) {
  collecting = std::move(collection);
}

void Router::check(const Collection& collection) {
  const Lock lock(mutex_);
  for (const std::shared_ptr<Size>& size : collection) {
    if (const auto& failure = serving_slot(*size, false)->failure) throw Error(*failure);
  }
}

// Finishes the slot's race, or else loads its kernels. Returns whether nothing is left to do.
bool Router::settle(const std::shared_ptr<Slot>& slot) {
  Lock lock(mutex_);
  if (!slot->compiled || slot->failure) return true;
  const std::shared_ptr<Race> race = due_race(*slot);
  const std::shared_ptr<const Choice> choice = slot->choice;
  const bool in_use = allows_kiln(choice->verdict) || !slot->contested;
  lock.unlock();
  if (race && !can_run_alone(*race, slot->spec.problem)) return true;  // left to the next call
  const Device device{served_type(), slot->device_index};
  try {
    const DeviceGuard guard(device);
    // A plan for another part of the GPU is timed and loaded by its next call, on its own stream.
    if (manager_.device(device.stream()) != slot->spec.gpu) return true;
    if (race) {
      if (const auto times = run_alone(*race, slot->spec.problem, device))
        conclude(*slot, *race, *times);
    } else if (in_use) {
      choice->plan.preload(device.stream());
    }
  } catch (const Error& error) {
    lock.lock();
    slot->failure = error;
  } catch (const std::exception&) {
    return true;  // PyTorch has no memory to spare, so the race is left to the layer's next call
  }
  return !race;
}

bool Router::settle() {
  Lock lock(mutex_);
  if (!builder_.hurry()) return false;
  bool done = true;
  for (const std::shared_ptr<Size>& size : table_.sizes()) {
    const std::shared_ptr<Slot> slot = serving_slot(*size, false);
    if (!slot || !slot->compiled || slot->failure) continue;
    try {
      done &= find_workspace(*size, *slot, std::shared_ptr(slot->choice), false, lock);
    } catch (const Error& error) {
      lock.lock();
      slot->failure = error;
    }
  }
  const std::vector<std::shared_ptr<Slot>> slots = table_.slots();
  lock.unlock();
  for (const std::shared_ptr<Slot>& slot : slots) done &= settle(slot);
  return done;
}

std::vector<ReportRow> Router::report() {
  const Lock lock(mutex_);
  std::vector<ReportRow> rows;
  for (const std::shared_ptr<Slot>& slot : table_.slots()) rows.push_back(row_for(*slot));
  refusals_.append_to(rows);
  return rows;
}

void Router::export_pack(const std::filesystem::path& folder) {
  std::vector<conv::Plan> plans;
  {
    const Lock lock(mutex_);
    for (const std::shared_ptr<Slot>& slot : table_.slots()) {
      if (slot->choice && !slot->failure) plans.push_back(slot->choice->plan);
    }
  }
  std::vector<std::shared_future<CompiledKernel>> compiles;
  for (const conv::Plan& plan : plans) {
    for (const auto& [pack, name] : plan.kernels(true))
      compiles.push_back(manager_.compile_async(pack, name, plan.device().arch));
  }
  for (const auto& compile : compiles) compile.get();
  manager_.export_pack(folder);
}

}  // namespace kiln::pytorch
