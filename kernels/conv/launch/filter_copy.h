#pragma once

#include "conv/launch/step.h"
#include "device/store/split_k.h"

// Launches of device/store/split_k.cuh, which copies a filter to another layout or adds up several.
namespace kiln::conv {

// Channels-last, with `pitch` elements for each tap.
device::Strides packed_filter(const device::Shape& shape, i64 pitch);

// A request that reads `from` and writes the filter that `shape` describes, and its launch.
Request filter_request(const Request& request, device::Shape shape, const Operand& from,
                       const Operand& to);
Step reduce_step(const Request& request, const device::split_k::Config& config,
                 const device::Params& params);

// The workspace that repack_filter() takes.
std::size_t repacked_filter_bytes(const Request& request, int pitch);
// Copies the filter of an fprop with one group to the workspace, as [destination channel][tap]
// [source channel] with `pitch` elements for each tap, and makes `request` read it from there. The
// elements past the channels are not written.
Step repack_filter(Request& request, int pitch);

}  // namespace kiln::conv
