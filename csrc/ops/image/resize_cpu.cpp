// Memory-bound: no AVX-512 build.
// A row of the result is a blend of input rows, which is then resampled along itself.
#include "ops/image/resize.h"

#include "cpu/lanes.h"
#include "cpu/weighted_sum.h"
#include "cpu/write_buffer.h"
#include "ops/image/pick_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

// No target has more sources than this.
i64 max_sources(const ResizeAxis& axis) {
  if (!axis.transposed) return axis.rule == kArea ? axis.slope / axis.scale + 2 : 4;
  return axis.slope == 0 ? axis.to : min(axis.to, (axis.rule == kCubic ? 4 : 2) * axis.scale / axis.slope + 4);
}

// The taps of a stretch of targets. The weights of kLanes neighbours lie side by side.
template <typename A>
class TapTable {
 public:
  TapTable(const ResizeAxis& axis, i64 longest)
      : axis_(axis),
        depth_(max_sources(axis)),
        padded_(round_up(longest, kLanes<A>)),
        sources_(padded_),
        repeats_(padded_),
        weights_(padded_ * depth_) {}

  void build(i64 first, i64 count) {
    fill<A>(weights_, round_up(count, kLanes<A>) * depth_, 0);
    all = {axis_.from + axis_.to, 0};
    maximum = 0;
    for (i64 i = 0; i < count; ++i) {
      Interval found = resize_sources(axis_, first + i);
      i64 used = 0;
      for (i64 source = found.first; source < found.end; ++source) {
        const A weight = resize_weight<A>(axis_, first + i, source);
        if (weight != 0) {
          used = source - found.first + 1;
          weights(i)[(used - 1) * kLanes<A>] = weight;
        } else if (used == 0 && source + 1 < found.end) {
          ++found.first;
        }
      }
      sources_[i] = {min(found.first, found.end - (found.end > 0)), 0};
      sources_[i].end = sources_[i].first + used;
      repeats_[i] = i > 0 && used == sources_[i - 1].end - sources_[i - 1].first;
      for (i64 tap = 0; tap < used && repeats_[i]; ++tap)
        repeats_[i] = weights(i)[tap * kLanes<A>] == weights(i - 1)[tap * kLanes<A>];
      maximum = max(maximum, used);
      all = {min(all.first, sources_[i].first), max(all.end, sources_[i].end)};
    }
    all.end = max(all.first, all.end);
  }

  BT_FN Interval sources(i64 i) const { return sources_[i]; }
  // Whether its taps are those of the target before, moved along, as in pooling.
  BT_FN bool repeats(i64 i) const { return repeats_[i]; }
  // Tap t is at t kLanes.
  BT_FN A* weights(i64 i) const { return weights_ + u64(i) / kLanes<A> * kLanes<A> * depth_ + u64(i) % kLanes<A>; }
  i64 depth() const { return depth_; }

  // Calls body(source, weight) for each source whose weight is not 0.
  template <typename Body>
  BT_FN void for_taps(i64 i, Body&& body) const {
    const A* weight = weights(i);
    for (i64 source = sources_[i].first; source < sources_[i].end; ++source, weight += kLanes<A>) {
      if (*weight != 0) body(source, *weight);
    }
  }

  Interval all = {};  // the sources of any target
  i64 maximum = 0;    // of one

 private:
  const ResizeAxis& axis_;
  const i64 depth_, padded_;
  const Scratch<Interval> sources_;
  const Scratch<bool> repeats_;
  const Scratch<A> weights_;
};

// The taps along a row of planes, a vector of targets at a time.
template <typename A>
class Picks {
 public:
  explicit Picks(i64 longest) : groups_(ceil_div(longest, kLanes<A>)), offsets_(round_up(longest, kLanes<A>)) {}

  void build(const TapTable<A>& table, i64 count) {
    farthest_ = 0;
    for (i64 i = 0; i < count; i += kLanes<A>) {
      Group group = {table.all.end, 0};
      const auto sources = [&](i64 lane) { return table.sources(min(i + lane, count - 1)); };
      for (int lane = 0; lane < kLanes<A>; ++lane) {
        group = {min(group.first, sources(lane).first), max(group.taps, sources(lane).end - sources(lane).first)};
      }
      for (int lane = 0; lane < kLanes<A>; ++lane) {
        offsets_[i + lane] = int(sources(lane).first - group.first);
        farthest_ = max(farthest_, offsets_[i + lane]);
      }
      groups_[i / kLanes<A>] = {group.first - table.all.first, group.taps};
    }
  }

  BT_FN void resample(const TapTable<A>& table, const A* row, i64 count, A* to) const {
    with_reach<A>(farthest_, [&](auto reach) BT_INLINE {
      const Group* group = groups_;
      const int* offsets = offsets_;
      const A* weights = table.weights(0);
      for (i64 i = 0, depth = table.depth(); i < count; i += kLanes<A>, ++group) {
        Vec<A> sum(A(-0.0));
        for (i64 tap = 0; tap < group->taps; ++tap) {
          const Vec<A> weight = load(weights + i * depth + tap * kLanes<A>);
          const Vec<A> value = pick<reach.value>(row + group->first + tap, offsets + i);
          sum = at::vec::fmadd(weight, value & (weight != Vec<A>(0)), sum);
        }
        store(to + i, group->taps ? sum : Vec<A>(0));
      }
    });
  }

 private:
  struct Group {
    i64 first, taps;
  };
  const Scratch<Group> groups_;
  const Scratch<int> offsets_;
  int farthest_ = 0;
};

// Resamples a row of pixels whose channels fit in one vector, as a photograph's do. Each store overwrites the excess of
// the one before.
template <typename A>
void resample_pixels(const TapTable<A>& table, const A* row, i64 count, i64 inner, A* to) {
  for (i64 i = 0, first = table.all.first; i < count; ++i, to += inner) {
    Vec<A> sum(table.sources(i).first < table.sources(i).end ? A(-0.0) : A(0));
    table.for_taps(i, [&](i64 x, A weight)
                          BT_INLINE { sum = at::vec::fmadd(Vec<A>(weight), load(row + (x - first) * inner), sum); });
    store(to, sum);
  }
}

// With channels last, up to this many taps are cheaper to take at once than an axis at a time.
constexpr i64 kFewTaps = 4;

// Rows are numbered by (strip of columns, plane, y).
template <typename T>
void resize_rows(const ResizeParams& p, const T* from, void* to, i64 strip, i64 begin, i64 end) {
  using A = Acc<T>;
  const i64 inner = p.to.inner, rows = p.to.planes * p.to.height, from_row = p.from.width * inner;
  TapTable<A> ys(p.y, p.to.height), xs(p.x, strip);
  Picks<A> picks(strip);
  WeightedSum<T> down(max<i64>(ys.depth(), kFewTaps), from + p.from.planes * p.from.height * from_row);
  WriteBuffer<A> out(to, p.to.dtype, strip * inner);
  ys.build(0, p.to.height);
  while (begin < end) {
    const i64 left = begin / rows * strip, count = min(strip, p.to.width - left);
    xs.build(left, count);
    if (inner == 1) picks.build(xs, count);
    const i64 length = (xs.all.end - xs.all.first) * inner,
              room = length + (inner == 1 ? xs.depth() : 0) + 3 * kLanes<A>;
    const Scratch<A> blended(room);
    fill<A>(blended + length, room - length, 0);
    WeightedSum<A> across(xs.depth(), blended + room);
    const bool wide = inner > kLanes<A>, at_once = wide && ys.maximum * xs.maximum <= kFewTaps;
    for (i64 plane = begin % rows / p.to.height, y = begin % p.to.height; plane < p.to.planes && begin < end; ++begin) {
      const T* image = from + pixel_offset(p.from, plane, 0, 0);
      A* row = out.reserve(pixel_offset(p.to, plane, y, left), count * inner, (inner > 1 ? inner : count) % kLanes<A>);
      if (!at_once) {
        down.clear();
        ys.for_taps(y, [&](i64 source, A weight) { down.add(source * from_row, weight); });
        down.run(image + xs.all.first * inner, length, blended);
      }
      if (inner == 1) picks.resample(xs, blended, count, row);
      if (inner > 1 && !wide) resample_pixels<A>(xs, blended, count, inner, row);
      for (i64 i = 0; wide && i < count; ++i, row += inner) {
        const i64 first = xs.sources(i).first;
        if (at_once) {
          if (!xs.repeats(i)) {
            down.clear();
            ys.for_taps(y, [&](i64 line, A share) {
              xs.for_taps(i, [&](i64 x, A weight) { down.add(line * from_row + (x - first) * inner, share * weight); });
            });
          }
          down.run(image + first * inner, inner, row);
        } else {
          if (!xs.repeats(i)) {
            across.clear();
            xs.for_taps(i, [&](i64 x, A weight) { across.add((x - first) * inner, weight); });
          }
          across.run(blended + (first - xs.all.first) * inner, inner, row);
        }
      }
      if (++y == p.to.height) {
        y = 0;
        ++plane;
      }
    }
  }
}

// With channels last, the nearest pixel is a copy of bytes.
void copy_pixels(const ResizeParams& p, const void* from, void* to) {
  const i64 bytes = p.to.inner * size_of(p.to.dtype), width = p.to.width;
  const Scratch<i64> columns(width);
  for (i64 x = 0; x < width; ++x) columns[x] = resize_sources(p.x, x).first * bytes;
  parallel_for(p.to.planes * p.to.height, width * p.to.inner, [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; ++row) {
      const i64 plane = fast_div(row, p.to.height), y = resize_sources(p.y, row - plane * p.to.height).first;
      const char* source = static_cast<const char*>(advance(from, p.from.dtype, pixel_offset(p.from, plane, y, 0)));
      char* target = static_cast<char*>(to) + row * width * bytes;
      for (i64 x = 0; x < width; ++x) std::memcpy(target + x * bytes, source + columns[x], bytes);
    }
  });
}

// The mean of each plane. Its last vector overlaps the one before, with the shared lanes cleared.
template <typename T>
void plane_means(const ResizeParams& p, const T* from, void* to, i64 begin, i64 end) {
  using A = Acc<T>;
  const i64 n = p.from.height * p.from.width, last = n - kLanes<A>;
  const Vec<A> fresh = Vec<A>::arange(0, 1) >= Vec<A>(A(round_up(n, kLanes<A>) - n));
  WriteBuffer<A> out(to, p.to.dtype, 4);
  for (i64 plane = begin; plane < end; plane += 4) {
    const T* planes[4];
    Vec<A> sums[4];
    for (int j = 0; j < 4; ++j) {
      planes[j] = from + min(plane + j, end - 1) * n;
      sums[j] = load(planes[j] + last) & fresh;
    }
    for (i64 i = 0; i < last; i += kLanes<A>) {
      for (int j = 0; j < 4; ++j) sums[j] = sums[j] + load(planes[j] + i);
    }
    A totals[4], *means = out.reserve(plane, min<i64>(4, end - plane), false);
    sum_lanes4(sums, totals);
    for (int j = 0; j < 4 && plane + j < end; ++j) means[j] = totals[j] / A(n);
  }
}

}  // namespace

void mean_of_planes(const ResizeParams& p, const void* from, void* to) {
  with_storage_type(p.from.dtype, [&]<typename T>(T) {
    parallel_for(p.from.planes, p.from.height * p.from.width,
                 [&](i64 begin, i64 end) { plane_means(p, static_cast<const T*>(from), to, begin, end); });
  });
}

void resize(const ResizeParams& p, const void* from, void* to) {
  const auto picks = [](const ResizeAxis& axis) { return axis.rule < kLinear && !axis.transposed; };
  if (picks(p.y) && picks(p.x) && p.to.inner > kLanes<float> && p.to.dtype == p.from.dtype)
    return copy_pixels(p, from, to);
  // A strip's blended row stays in L1 where it can.
  const i64 per_column = p.to.inner * ceil_div(p.from.width, p.to.width);
  const i64 strip = min(p.to.width, round_up(ceil_div<i64>(2048, per_column), 16));
  const i64 cost = strip * per_column * ceil_div(p.from.height, p.to.height);
  with_storage_type(p.from.dtype, [&]<typename T>(T) {
    parallel_for(ceil_div(p.to.width, strip) * p.to.planes * p.to.height, cost,
                 [&](i64 begin, i64 end) { resize_rows(p, static_cast<const T*>(from), to, strip, begin, end); });
  });
}

}  // namespace bt::cpu::BT_ISA
