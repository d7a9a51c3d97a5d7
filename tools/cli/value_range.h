#pragma once

#include <string_view>

#include "verify/host_data.h"

// `kiln conv` rounds its data to a type, but never lets a type's range turn it into other data.
namespace kiln::cli {

// Throws if a value of `array` became infinite or saturated in `rounded`, which is packed in the
// array's order, if an integer type lost a fraction, or if all became zero, as only a vector such
// as a bias may harmlessly do.
void check_input_range(const tools::Array& array, const tools::HostTensor& rounded,
                       std::string_view path);

// Throws if `output`, which is packed, holds an infinity or a NaN that only overflow explains.
void check_result_range(const tools::HostData& data, const tools::HostTensor& output);

// Whether a packed tensor has an element that is neither zero, infinite nor NaN.
bool has_ordinary_value(const tools::HostTensor& tensor);

}  // namespace kiln::cli
