#include "conv/depthwise/boxes.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "conv/problem/layout.h"

namespace kiln::conv::depthwise {
namespace {

using device::dim_at;
using device::kAxes;
using device::kBatchRegisters;
using device::kDims;
using device::Shape;
using device::Strides;

using device::kLineBytes;
using device::kSectorBytes;

int widest_vector(const Request& request, Strides strides, int along, int channels, i64 width) {
  if (along == kChannel) return channel_vector(request, strides, channels, request.type);
  if (strides.spatial[0] != 1) return 1;
  if (channels == 1) strides.channel = 0;
  return row_vector(request, strides, width, 0, kVectorBytes / request.element_bytes());
}

Access access_of(const Request& request, const Strides& strides, int channels, i64 width) {
  const int along = channels > 1 && strides.channel < strides.spatial[0] ? kChannel : 0;
  return {along, widest_vector(request, strides, along, channels, width)};
}

double count_requests(const Box& box, int threads) {
  return static_cast<double>(box.steps(threads).product() *
                             ceil_div<i64>(box.lanes(threads).product(), 32));
}

}  // namespace

Work Work::operator+(const Work& other) const {
  return {instructions + other.instructions,
          wavefronts + other.wavefronts,
          tensor_clocks + other.tensor_clocks,
          l2_bytes + other.l2_bytes,
          pieces + other.pieces,
          round_trips + other.round_trips};
}

Work Work::operator+(const FusionWork& other) const {
  return *this + Work{other.instructions, other.wavefronts};
}

Work Work::operator*(double times) const {
  return {times * instructions, times * wavefronts, times * tensor_clocks,
          times * l2_bytes,     times * pieces,     times * round_trips};
}

Access source_access(const Request& request) {
  const Shape& shape = request.shape;
  return access_of(request, shape.source_strides(), shape.groups * shape.source_channels(),
                   shape.source_size(0));
}

Access tiled_access(const Request& request) {
  const Shape& shape = request.shape;
  const int channels = shape.groups * shape.dest_channels();
  const i64 width = shape.dest_size(0);
  if (!request.is_fprop()) return access_of(request, shape.extents.y_strides, channels, width);
  Access access = access_of(request, shape.dest_strides(), channels, width);
  // A rewrite may ask for f32 sums of 16-bit inputs.
  const auto most = static_cast<int>(kVectorBytes / size_of(request.out.view.type));
  access.vector =
      std::min({most, access.vector,
                widest_vector(request, shape.extents.z_strides, access.along, channels, width)});
  return access;
}

Box source_box(const Request& request, Tiling& tiling, Access access) {
  const Shape& shape = request.shape;
  Box box{.size = tiling.size, .spacing = tiling.spacing, .along = access.along};
  for (int axis = 0; axis < kAxes; ++axis)
    box.size[axis] = tiling.reach(shape, axis).span(tiling.size[axis]);
  box.size[kChannel] *= shape.source_channels();
  tiling.lead = 0;
  if (box.along == kChannel) {
    box.vector = std::gcd(access.vector, box.size[kChannel]);
  } else if (tiling.spacing[0] == 1) {
    const auto reach = tiling.reach(shape, 0);
    const bool alone = tiling.size[0] >= shape.dest_size(0);
    box.vector = std::gcd(access.vector, alone ? 0 : reach.advance(tiling.size[0]));
    box.vector = std::gcd(box.vector, tiling.section_pitch(shape, 0));
    tiling.lead = reach.first & (box.vector - 1);
    box.size[0] = round_up(tiling.lead + box.size[0], box.vector);
  }
  return box;
}

Box tiled_box(const Request& request, const Tiling& tiling, Access access) {
  Box box{.size = tiling.size, .spacing = tiling.spacing, .along = access.along};
  box.size[kChannel] *= request.shape.dest_channels();
  if (box.spacing[box.along] == 1) box.vector = std::gcd(access.vector, box.size[box.along]);
  return box;
}

void lay_out(Box& box, int innermost, const Index& padding) {
  int pitch = 1;
  for (int rank = 0; rank < kDims; ++rank) {
    const int dim = dim_at(rank, innermost);
    box.pitch[dim] = pitch + padding[dim];
    pitch = box.pitch[dim] * box.size[dim];
  }
}

int count_wavefronts(const Box& box, int element_bytes, int bytes,
                     const std::function<Index(int)>& place) {
  // Wide accesses are served a line's worth of lanes at a time.
  const int width = std::max(bytes, 4), lanes = kLineBytes / width;
  int wavefronts = 0;
  for (int first = 0; first < 32; first += lanes) {
    std::array<int, 32> words{}, in_bank{};
    for (int i = 0; i < lanes; ++i) {
      words[i] = place(first + i).dot(box.pitch) * element_bytes / width;
      if (std::count(words.begin(), words.begin() + i, words[i]) == 0) ++in_bank[words[i] % lanes];
    }
    wavefronts += std::ranges::max(in_bank);
  }
  return wavefronts;
}

i64 tiled_pitch(const Request& request) {
  const Shape& shape = request.shape;
  return (request.is_fprop() ? shape.dest_strides() : shape.extents.y_strides).spatial[0];
}

Work touch_work(const Box& box, int element_bytes, i64 pitch, double requests) {
  const int bytes = box.size[box.along] * element_bytes;
  const double pieces = static_cast<double>(box.size.product()) / box.size[box.along];
  if (box.along == kChannel && box.size[kChannel] >= pitch && bytes < kLineBytes) {
    // Whole pixels run on into each other.
    const double lines = pieces * bytes / kLineBytes;
    return {.instructions = requests,
            .wavefronts = std::max(requests, lines),
            .l2_bytes = pieces * bytes,
            .pieces = lines};
  }
  const i64 alignment =
      (box.along == kChannel ? std::gcd(box.size[kChannel], pitch) : box.vector) * element_bytes;
  // A sector that two blocks of channels share is moved twice, or written in parts.
  const bool splits_sectors =
      box.along == kChannel && box.size[kChannel] < pitch && alignment % kSectorBytes != 0;
  return {.instructions = requests,
          .wavefronts = std::max(requests, pieces * ceil_div(bytes, kLineBytes)),
          .l2_bytes = pieces *
                      static_cast<double>(bytes + kSectorBytes - std::gcd(alignment, kSectorBytes)),
          .pieces = splits_sectors ? 3 * pieces : pieces};
}

Work load_work(const Box& box, int threads, int element_bytes, i64 pitch) {
  const double requests = count_requests(box, threads);
  Work work = touch_work(box, element_bytes, pitch, requests);
  work.instructions += threads + 4.5 * requests;
  if (box.is_async(element_bytes)) return work;
  const i64 words = box.steps(threads).product() * ceil_div(box.vector * element_bytes, 4);
  return work + Work{.instructions = (1.5 * box.vector - 1) * requests,
                     .wavefronts = box.vector * requests,
                     .round_trips = static_cast<double>(ceil_div<i64>(words, kBatchRegisters))};
}

Work store_work(const Box& box, int threads, int element_bytes, i64 pitch) {
  const double requests = count_requests(box, threads);
  const int reads = box.pitch[box.along] == 1 ? ceil_div(box.vector, 4) : box.vector;
  return touch_work(box, element_bytes, pitch, requests) +
         Work{threads + (2 + reads + 0.5 * box.vector) * requests, box.vector * requests};
}

Work source_work(const Request& request, const Box& box, int threads) {
  return load_work(box, threads, request.element_bytes(),
                   request.shape.source_strides().spatial[0]) +
         prologue_work(request, box, threads);
}

bool loads_async(const Request& request, const Box& source, const Box& dest) {
  const int bytes = request.element_bytes();
  return source.is_async(bytes) && (request.is_fprop() || dest.is_async(bytes));
}

bool is_movable(const Box& box, int threads) {
  constexpr int kMostSteps = 64;
  return box.steps(threads).product() <= kMostSteps;
}

}  // namespace kiln::conv::depthwise
