#include "kiln/tuner.h"

#include "boundary.h"

struct kiln_trials {
  std::vector<kiln::Trial> list;
};

namespace kiln::c {
namespace {

static_assert(static_cast<int>(Trial::Status::kNotTried) == KILN_TRIAL_NOT_TRIED);
static_assert(static_cast<int>(TunedKernel::Match::kDefault) == KILN_MATCH_DEFAULT);

TuneOptions to_options(const kiln_tune_options* pointer) {
  const kiln_tune_options given = read(pointer, "options");
  TuneOptions options{
      .with = to_static_values(given.values), .stream = given.stream, .record = given.forget == 0};
  if (given.budget_seconds != nullptr) options.budget_seconds = *given.budget_seconds;
  if (given.tolerance != nullptr) options.tolerance = *given.tolerance;
  if (given.progress != nullptr) {
    options.progress = [given](std::size_t done, std::size_t total) {
      given.progress(done, total, given.user);
    };
  }
  return options;
}

}  // namespace
}  // namespace kiln::c

namespace c = kiln::c;

kiln_status kiln_tune(kiln_manager* manager, const kiln_pack* pack, const char* name,
                      const kiln_value* arguments, size_t count, const kiln_tune_options* options,
                      kiln_trials** trials) {
  return c::create(trials, [&] {
    return kiln::tune(c::manager_of(manager), c::pack_of(pack), c::text(name, "name"),
                      c::ValueList(arguments, count), c::to_options(options));
  });
}

void kiln_trials_destroy(kiln_trials* trials) { delete trials; }

size_t kiln_trials_count(const kiln_trials* trials) {
  return trials != nullptr ? trials->list.size() : 0;
}

kiln_status kiln_trials_get(const kiln_trials* trials, size_t index, kiln_trial* trial) {
  return c::guarded([&] {
    if (index >= c::required(trials, "trials").list.size()) c::refuse("index", "is past the end");
    const kiln::Trial& one = trials->list[index];
    c::write(
        trial,
        {0, one.name.c_str(), one.message.c_str(), one.microseconds, static_cast<int>(one.status)},
        "trial");
  });
}

kiln_status kiln_choose(kiln_manager* manager, const kiln_pack* pack, const char* name,
                        const kiln_value* arguments, size_t count, const kiln_tune_options* options,
                        kiln_kernel** kernel, kiln_choice* choice) {
  return c::guarded([&] {
    c::required(kernel, "the pointer for the result") = nullptr;
    const kiln::TunedKernel tuned =
        kiln::choose(c::manager_of(manager), c::pack_of(pack), c::text(name, "name"),
                     c::ValueList(arguments, count), c::to_options(options));
    auto made = std::make_unique<kiln_kernel>(
        kiln_kernel{tuned.kernel, to_string(tuned.tunables), tuned.description});
    if (choice != nullptr) {
      c::write(
          choice,
          {0, made->tunables.c_str(), made->description.c_str(), static_cast<int>(tuned.match)},
          "choice");
    }
    *kernel = made.release();
  });
}
