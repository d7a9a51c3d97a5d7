#pragma once

#include "conv/depthwise/config.h"

namespace kiln::device::depthwise {

// A tap that brings a source to an output.
struct Meeting {
  int source;
  int output;
  int tap;
  bool is_first;  // of that source's
};

struct Config {
  Tiling tiling;
  Box source;
  Box dest;    // dy; or an fprop's results, unless threads store their own
  Box filter;  // of an fprop, as floats
  // The outputs that a thread works on at once: columns, rows, and 1 or 2 channels.
  Index run;
  // W if shared memory is channels-first, or the channel. Threads are neighbours along it too.
  int innermost = kChannel;
  // The filter's rows are a loop, or in a filter gradient belong to different threads, as its
  // planes always are. Otherwise they are unrolled, and each source row is read once.
  bool by_row = false;
  int store_vector = 1;  // where threads store their own
  int slots = 1;         // threads that share each sum of a filter gradient
  int element_bytes = 2;
  KILN_FIELDS(tiling, source, dest, filter, run, innermost, by_row, store_vector, slots,
              element_bytes);

  // A tile, in runs.
  [[nodiscard]] KILN_CONSTEXPR Index runs(const Shape& shape) const {
    return tiling.size.with(kChannel, tiling.size[kChannel] * shape.dest_channels()).over(run);
  }
  [[nodiscard]] KILN_CONSTEXPR int unrolled_rows(const Shape& shape) const {
    return by_row ? 1 : shape.axes[1].filter;
  }
  [[nodiscard]] KILN_CONSTEXPR int unrolled_taps(const Shape& shape) const {
    return unrolled_rows(shape) * tiling.taps(shape, 0);
  }
  // The widest read that is aligned wherever a run of `columns` starts.
  [[nodiscard]] KILN_CONSTEXPR int read_vector(int columns) const {
    return innermost == 0 ? smaller(columns & -columns, 16 / element_bytes) : 1;
  }
  // Along one axis of a run. Where that covers a small image, some sources are known to be padding.
  template <class Use>
  KILN_CONSTEXPR void for_each_meeting(const Shape& shape, int axis, int outputs,
                                       bool skips_padding, Use use) const {
    const Reach reach = tiling.reach(shape, axis);
    const i64 size = shape.dest_size(axis);
    skips_padding &= size != kRuntime && size <= outputs && tiling.spacing[axis] == 1 &&
                     tiling.section[axis] == 0;
    for (int source = 0; source < reach.span(outputs); ++source) {
      const int place = reach.first + source;
      if (skips_padding && (place < 0 || place >= shape.source_size(axis))) continue;
      bool is_first = true;
      for (int output = 0; output < outputs; ++output) {
        const int tap = reach.tap(output, source);
        if (tap < 0) continue;
        use(Meeting{source, output, tap, is_first});
        is_first = false;
      }
    }
  }

  // Each run is a part.
  [[nodiscard]] KILN_CONSTEXPR MomentsTable moments_table(const Shape& shape) const {
    const Index count = runs(shape);
    return {count[kImage], count[0] * count[1] * count[2], count[kChannel] * run[kChannel]};
  }

  [[nodiscard]] KILN_CONSTEXPR int stage_bytes(const Shape& shape) const {
    return source.bytes(element_bytes) +
           (shape.pass == Pass::kBackwardFilter ? dest.bytes(element_bytes) : 0);
  }
  // A filter gradient ends with a row of this length for each of a thread's accumulators.
  [[nodiscard]] KILN_CONSTEXPR int acc_pitch() const { return tiling.threads + 1; }
  // A table of statistics would follow.
  [[nodiscard]] KILN_CONSTEXPR int shared_bytes(const Shape& shape) const {
    const int stages = tiling.stages * stage_bytes(shape);
    if (shape.pass != Pass::kBackwardFilter) return stages + filter.bytes(4) + dest.bytes(4);
    return larger(stages, unrolled_taps(shape) * run[kChannel] * acc_pitch() * 4);
  }
};

}  // namespace kiln::device::depthwise
