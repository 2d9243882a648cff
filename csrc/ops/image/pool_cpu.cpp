// Memory-bound: no AVX-512 build.
#include "common/convert.h"
#include "cpu/lanes.h"
#include "cpu/write_buffer.h"
#include "ops/image/pick_cpu.h"
#include "ops/image/windows.h"

namespace bt::cpu::BT_ISA {
namespace {

// The best value so far in each lane, and its place, as the bits of an integer.
template <typename A>
struct RunningMax {
  using Index = std::conditional_t<sizeof(A) == 4, int32_t, int64_t>;

  static BT_FN Vec<A> mark(i64 place) { return Vec<A>(__builtin_bit_cast(A, Index(place))); }

  BT_FN void update(Vec<A> other, i64 where) {
    const Vec<A> wins = (other > value) | other.isnan();
    value = math::select(wins, other, value);
    place = math::select(wins, mark(where), place);
  }

  Vec<A> value{-kInfinity<A>}, place = mark(-1);
};

// Lanes are channels.
template <typename T>
void pool_channels(const WindowParams& p, const T* image, T* windows, i64* indices, i64 begin, i64 end) {
  using A = Acc<T>;
  const i64 inner = p.image.inner;
  const Scratch<typename RunningMax<A>::Index> places(inner + kLanes<A>);
  for (i64 row = begin; row < end; ++row) {
    const T* plane = image + pixel_offset(p.image, row / p.y.count, 0, 0);
    const Interval ys = pixels_under(p.y, row % p.y.count);
    for (i64 o = 0, at = row * p.x.count * inner; o < p.x.count; ++o, at += inner) {
      const Interval xs = pixels_under(p.x, o);
      const auto pool = [&, width = p.x.size]<int kVectors>(i64 c, auto count) BT_INLINE {
        RunningMax<A> best[kVectors];
        for (RunningMax<A>& one : best) one.place = RunningMax<A>::mark(ys.first * width + xs.first);
        for (i64 y = ys.first; y < ys.end; ++y) {
          for (i64 i = y * width + xs.first; i < y * width + xs.end; ++i) {
            for (int v = 0; v < kVectors; ++v) best[v].update(load(plane + i * inner + c + v * kLanes<A>, count), i);
          }
        }
        for (int v = 0; v < kVectors; ++v) {
          store(windows + at + c + v * kLanes<A>, best[v].value, count);
          best[v].place.store(places + c + v * kLanes<A>);
        }
      };
      const i64 maximum = inner / (4 * kLanes<A>)*(4 * kLanes<A>);
      for (i64 c = 0; c < maximum; c += 4 * kLanes<A>) pool.template operator()<4>(c, Full{});
      for_lanes<A>(inner - maximum,
                   [&](i64 c, auto count) BT_INLINE { pool.template operator()<1>(maximum + c, count); });
      for (i64 c = 0; c < inner; ++c) indices[at + c] = places[c];
    }
  }
}

// Lanes are neighbouring windows, over a ring of rows that are padded with -inf.
template <typename A, int kReach>
void pool_planes(const WindowParams& p, const void* image, void* windows, i64* indices, i64 begin, i64 end) {
  const i64 stride = p.x.count > 1 ? p.x.stride : 0, slots = min(p.y.taps, p.y.size), count = p.x.count;
  const i64 pitch = p.x.padded + 3 * kLanes<A> + min<i64>(count, kLanes<A>) * stride;
  int offsets[kLanes<A>];
  for (int i = 0; i < kLanes<A>; ++i) offsets[i] = int(min<i64>(i, count - 1) * stride);
  const Scratch<A> ring(slots * pitch);
  const Scratch<const A*> lines(slots);
  const Scratch<typename RunningMax<A>::Index> places(count + kLanes<A>);
  fill<A>(ring, slots * pitch, -kInfinity<A>);
  WriteBuffer<A> out(windows, p.windows.dtype, count);

  for (i64 row = begin, staged = 0; row < end; ++row) {
    const i64 top = fast_div(row, p.y.count) * p.y.size;
    const Interval ys = pixels_under(p.y, row - fast_div(row, p.y.count) * p.y.count);
    for (i64 y = top + ys.first; y < top + ys.end; ++y) {
      A* line = ring + (y - fast_div(y, slots) * slots) * pitch;
      lines[y - top - ys.first] = line;
      if (y < staged) continue;
      read_block(Block{advance(image, p.image.dtype, y * p.x.size), p.image.dtype, 0, 1}, 1, p.x.size,
                 line + p.x.before, 0);
      store(line + p.x.before + p.x.size, Vec<A>(-kInfinity<A>));
    }
    staged = top + ys.end;

    A* values = out.reserve(row * count, count, count % kLanes<A>);
    for (i64 o = 0; o < count; o += kLanes<A>) {
      RunningMax<A> best;
      for (i64 y = 0; y < ys.end - ys.first; ++y) {
        for (i64 tap = 0; tap < p.x.taps; ++tap)
          best.update(pick<kReach>(lines[y] + o * stride + tap, offsets), y * p.x.size + tap);
      }
      store(values + o, best.value);
      best.place.store(places + o);
    }
    // Where every value is -inf, the index is that of the window's first pixel.
    i64* to = indices + row * count;
    for (i64 o = 0, corner = ys.first * p.x.size, left = -p.x.before; o < count; ++o, left += stride)
      to[o] = corner + (places[o] < 0 ? max<i64>(left, 0) : left + places[o]);
  }
}

}  // namespace

void max_pool(const WindowParams& p, const void* image, void* windows, i64* indices) {
  parallel_for(p.image.planes * p.y.count, p.x.count * p.image.inner * 4, [&](i64 begin, i64 end) {
    if (p.image.inner > 1) {
      return with_storage_type(p.image.dtype, [&]<typename T>(T) {
        pool_channels(p, static_cast<const T*>(image), static_cast<T*>(windows), indices, begin, end);
      });
    }
    with_arithmetic_type(p.image.dtype, [&]<typename A>(A) {
      with_reach<A>((min<i64>(p.x.count, kLanes<A>) - 1) * p.x.stride,
                    [&](auto reach) { pool_planes<A, reach.value>(p, image, windows, indices, begin, end); });
    });
  });
}

// A task owns some channels of a plane, so each sum has one order. For a half type the sums are kept in a float32
// buffer.
void max_unpool(const WindowParams& p, const void* windows, const i64* indices, void* image) {
  constexpr i64 kChannels = 32;
  const i64 inner = p.image.inner, pixels = p.y.size * p.x.size, outputs = p.y.count * p.x.count;
  const i64 parts = ceil_div(inner, kChannels), width = min(inner, kChannels);
  with_storage_type(p.image.dtype, [&]<typename T>(T) {
    using A = Acc<T>;
    constexpr bool kBuffered = !std::is_same_v<T, A>;
    parallel_for(p.image.planes * parts, pixels * width, [&](i64 begin, i64 end) {
      const Scratch<A> buffer(kBuffered ? pixels * width : 0);
      for (i64 task = begin; task < end; ++task) {
        const i64 first = task % parts * kChannels, channels = min(kChannels, inner - first);
        T* plane = static_cast<T*>(image) + task / parts * pixels * inner + first;
        A* sums = kBuffered ? buffer.get() : reinterpret_cast<A*>(plane);
        const i64 pitch = kBuffered ? channels : inner, runs = parts > 1 ? pixels : 1, run = pixels * channels / runs;
        for (i64 i = 0; i < runs; ++i) fill<A>(sums + i * pitch, run, 0);
        for (i64 o = 0, at = task / parts * outputs * inner + first; o < outputs; ++o, at += inner) {
          for (i64 c = 0; c < channels; ++c) {
            const i64 index = indices[at + c];
            if (u64(index) < u64(pixels))
              sums[index * pitch + c] += from_storage(A(), static_cast<const T*>(windows)[at + c]);
          }
        }
        for (i64 i = 0; kBuffered && i < runs; ++i) write_row(sums + i * pitch, run, plane + i * inner, p.image.dtype);
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
