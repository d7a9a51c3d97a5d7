#pragma once

#include "arrays.h"
#include "kiln/conv.h"

// The classes of kiln.conv are plain Python data. These read them.
namespace kiln::python {

conv::Tensor to_tensor(const Array& array, std::string_view name);
conv::Window to_window(nb::handle window);
conv::Problem to_problem(nb::handle object);
conv::PlanOptions to_plan_options(nb::handle object);
conv::Scalars to_scalars(nb::handle object);

}  // namespace kiln::python
