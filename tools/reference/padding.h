#pragma once

#include <optional>

#include "kiln/conv/problem.h"

namespace kiln::conv {

// A kernel may multiply the zeros around its source, or leave them out. That shows only where the
// other factor, `b` of reference_sums(), isn't finite.
//
// Gives nothing if all of `b` is finite. Otherwise it gives the problem with those zeros inside a
// source whose strides are all 0. With a zero for that source, a sum is NaN where it may show.
std::optional<Problem> padding_probe(const Problem& problem, const void* b);

}  // namespace kiln::conv
