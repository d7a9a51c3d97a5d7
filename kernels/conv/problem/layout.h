#pragma once

#include "conv/problem/request.h"

// What the strides of a request's tensors allow: vectors, and axes that can be merged.
namespace kiln::conv {

// A source with fewer channels may be channels-last, and its taps are taken several at a time.
inline constexpr int kFewChannels = 16;

// What an MMA takes of the reduction, in any type.
inline constexpr int kMmaDepthBytes = 32;
// Whether a group's source channels fill whole MMAs.
bool fills_mmas(const Request& request);

// The widest vector, in elements, that every access along the channel axis can be. There are
// `channels` in each group.
int channel_vector(const Request& request, const device::Strides& strides, int channels,
                   DataType type);
// The same for the output and z.
int output_vector(const Request& request);

// The most pixels, up to `most`, that start every row of a tensor, and of its strips, aligned.
int row_vector(const Request& request, const device::Strides& strides, i64 row, i64 strip,
               int most);

// Of a strided data gradient, and otherwise 1. Saturates at 2^31.
i64 count_phases(const device::Shape& shape);
// Whether an fprop's positions are the pixels of an output, and of a z, that are flat.
bool has_flat_dest(const Request& request);

// Whether each output pixel reads just the input pixel at its own place.
bool is_pointwise(const device::Shape& shape);
// Whether the pixels of each channel of an image lie end to end.
bool has_contiguous_planes(const device::Strides& strides, const i64 (&sizes)[device::kAxes]);
bool has_contiguous_nchw_filter(const device::Shape& shape);
// Whether all pixels of all images lie at one stride.
bool is_flat(const device::Strides& strides, const i64 (&sizes)[device::kAxes]);

}  // namespace kiln::conv
