#pragma once

#include "verify/random_problem.h"

// The steps by which random_call() gives a problem its Parts.
namespace kiln::tools {

// Pads or upsamples. `input` has the spatial sizes, and changes so that the window stays valid and
// the output about as large.
void add_resampling(Dice& dice, const Parts& parts, Dims& input, conv::Window& window);

// The prologue, the channel norm and the statistics, with their scalars. A problem with any part
// may also get its residual after the activation.
void add_fusions(Dice& dice, const Parts& parts, bool exact, Call& call);

}  // namespace kiln::tools
