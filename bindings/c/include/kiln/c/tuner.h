/* Part of kiln.h: tuning a kernel of one's own. See kiln/tuner.h. */
#ifndef KILN_C_TUNER_H
#define KILN_C_TUNER_H

#include "kiln/c/runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct kiln_trials kiln_trials;

typedef struct kiln_tune_options {
  size_t size;
  const char* values; /* template arguments, and any tunables that are to stay fixed */
  kiln_stream stream;
  const double* budget_seconds; /* 60 by default; 0: no limit */
  const double* tolerance;      /* relative to an output's largest element */
  int64_t forget;               /* don't record the winner */
  void (*progress)(size_t done, size_t total, void* user);
  void* user;
} kiln_tune_options;

enum { KILN_TRIAL_OK, KILN_TRIAL_WRONG, KILN_TRIAL_FAILED, KILN_TRIAL_NOT_TRIED };

typedef struct kiln_trial {
  size_t size;
  const char* tunables; /* in the form of kiln_get_options.values */
  const char* message;  /* what went wrong */
  double microseconds;
  int64_t outcome;
} kiln_trial;

/* Tries each allowed setting on the arguments of a launch. Every buffer ends as it began. The
 * trials come fastest first, with those that failed last. */
KILN_C_API kiln_status kiln_tune(kiln_manager* manager, const kiln_pack* pack, const char* name,
                                 const kiln_value* arguments, size_t count,
                                 const kiln_tune_options* options, kiln_trials** trials);
KILN_C_API void kiln_trials_destroy(kiln_trials* trials);
KILN_C_API size_t kiln_trials_count(const kiln_trials* trials);
KILN_C_API kiln_status kiln_trials_get(const kiln_trials* trials, size_t index, kiln_trial* trial);

enum { KILN_MATCH_EXACT, KILN_MATCH_NEAREST, KILN_MATCH_DEFAULT };

/* Its text lives as long as the kernel's handle. */
typedef struct kiln_choice {
  size_t size;
  const char* tunables;
  const char* description;
  int64_t match;
} kiln_choice;

/* The kernel with the best tunables on record. The arguments are those of a launch, or just the
 * ones that aren't pointers. `choice` may be null. */
KILN_C_API kiln_status kiln_choose(kiln_manager* manager, const kiln_pack* pack, const char* name,
                                   const kiln_value* arguments, size_t count,
                                   const kiln_tune_options* options, kiln_kernel** kernel,
                                   kiln_choice* choice);

#ifdef __cplusplus
}
#endif

#endif
