#pragma once

#include "kiln/conv/algorithms.h"  // IWYU pragma: export
#include "kiln/conv/plan.h"        // IWYU pragma: export
#include "kiln/conv/problem.h"     // IWYU pragma: export
