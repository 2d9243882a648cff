// Memory-bound: no AVX-512 build.
#include "cpu/outbox.h"
#include "ops/spatial/windows.h"

namespace bt::cpu::BT_ISA {
namespace {

// For a short row, calling memcpy costs as much as copying.
BT_FN void copy_bytes(char* to, const char* from, i64 n) {
  constexpr i64 kPiece = sizeof(Vec<float>);
  if (n < kPiece || n > 1024) return void(std::memcpy(to, from, n));
  for (i64 i = 0; i + kPiece < n; i += kPiece)
    store(reinterpret_cast<float*>(to + i), load(reinterpret_cast<const float*>(from + i)));
  std::memcpy(to + n - kPiece, from + n - kPiece, kPiece);
}

// One row of one tap. T only has the elements' size.
template <typename T>
BT_FN void unfold_row(const WindowParams& p, const T* from, i64 tap, Interval inside, T* to) {
  const i64 inner = p.image.inner, stride = p.x.stride;
  const auto pad = [&](i64 first, i64 end) BT_INLINE {
    for (i64 o = first; o < end; ++o) {
      const i64 x = shown_at(p.x, p.border, o * stride + tap);
      if (inner == 1) {
        to[o] = x < 0 ? T() : from[x];
      } else if (x < 0) {
        std::memset(to + o * inner, 0, inner * sizeof(T));
      } else {
        std::memcpy(to + o * inner, from + x * inner, inner * sizeof(T));
      }
    }
  };
  pad(0, inside.first);
  const i64 shift = tap - p.x.before, n = inside.end - inside.first;
  if (stride == 1 && n > 0) {
    copy_bytes(reinterpret_cast<char*>(to + inside.first * inner),
               reinterpret_cast<const char*>(from + (inside.first + shift) * inner), n * inner * sizeof(T));
  } else if (stride == 2) {
    for (i64 o = inside.first; o < inside.end; ++o) to[o] = from[2 * o + shift];
  } else {
    for (i64 o = inside.first; o < inside.end; ++o) to[o] = from[o * stride + shift];
  }
  pad(inside.end, p.x.count);
}

template <typename T>
void unfold_as(const WindowParams& params, const T* image, T* windows) {
  const i64 row_size = params.x.count * params.image.inner;
  parallel_for(params.image.planes * params.windows.height, row_size, [=](i64 row, i64 end) {
    const WindowParams p = params;  // which no store can then be taken to change
    while (row < end) {
      const i64 plane = row / p.windows.height, tap = row % p.windows.height / p.y.count;
      const i64 tap_y = tap / p.x.taps, tap_x = tap % p.x.taps;
      const auto reaching = [&](i64 position) {
        return lesser(greater<i64>(divided_up(position - tap_x, p.x.stride), 0), p.x.count);
      };
      const Interval inside = {reaching(p.x.before), reaching(p.x.before + p.x.size)};
      for (i64 o = row % p.y.count; o < p.y.count && row < end; ++o, ++row) {
        const i64 y = shown_at(p.y, p.border, o * p.y.stride + tap_y);
        T* to = windows + row * row_size;
        y < 0 ? void(std::memset(to, 0, row_size * sizeof(T)))
              : unfold_row(p, image + pixel_offset(p.image, plane, y, 0), tap_x, inside, to);
      }
    }
  });
}

template <typename A>
BT_FN void add_to(A* __restrict to, i64 step, const A* __restrict from, i64 n) {
  if (step == 1) {
    for (i64 i = 0; i < n; ++i) to[i] += from[i];
  } else {
    for (i64 i = 0; i < n; ++i) to[i * step] += from[i];
  }
}

// Sums what falls on a row of the image into one padded row, and then folds its ends in.
template <typename A>
void fold_rows(const WindowParams& p, const void* windows, void* image, i64 begin, i64 end) {
  const i64 inner = p.image.inner, row_size = p.x.count * inner, image_row = p.x.size * inner;
  // The sums reach over the image and the padded axis, either of which may stick out.
  const i64 low = greater<i64>(-p.x.before, 0), total = (low + greater(p.x.padded, p.x.before + p.x.size)) * inner;
  const Scratch<A> sums(total + kLanes<A>), spare(row_size + kLanes<A>);
  A *padded = sums + low * inner, *own = padded + p.x.before * inner;
  Outbox<A> out(image, p.image.dtype, image_row);
  for (i64 row = begin; row < end; ++row) {
    const i64 plane = divided(row, p.y.size), y = row - plane * p.y.size;
    fill<A>(sums, round_up(total, kLanes<A>), 0);
    for (int side = 0; side < 3; ++side) {
      const Interval positions = showing(p.y, p.border, y, side);
      for (i64 position = positions.first; position < positions.end; ++position) {
        const Interval over = windows_over(p.y, position);
        for (i64 o = over.first; o < over.end; ++o) {
          for (i64 tap = 0; tap < p.x.taps; ++tap) {
            const i64 from = ((position - o * p.y.stride) * p.x.taps + tap) * p.y.count + o;
            const void* data = advance(windows, p.windows.dtype, pixel_offset(p.windows, plane, from, 0));
            add_to(padded + tap, p.x.stride, read_row<A>(data, p.windows.dtype, 1, row_size, spare), row_size);
          }
        }
      }
    }
    const auto fold_in = [&](Interval ends) {
      for (i64 position = ends.first; position < ends.end && p.border != kZeros; ++position)
        add_to(own + shown_at(p.x, p.border, position) * inner, 1, padded + position * inner, inner);
    };
    fold_in(clipped(0, p.x.before, p.x.padded));
    fold_in(clipped(p.x.before + p.x.size, p.x.padded, p.x.padded));
    std::memcpy(out.reserve(row * image_row, image_row, false), own, image_row * sizeof(A));
  }
}

}  // namespace

void unfold(const WindowParams& p, const void* image, void* windows) {
  const auto run = [&]<typename T>(T) { unfold_as(p, static_cast<const T*>(image), static_cast<T*>(windows)); };
  const int size = size_of(p.image.dtype);
  size == 2 ? run(u16()) : size == 4 ? run(u32()) : run(u64());
}

void fold(const WindowParams& p, const void* windows, void* image) {
  with_arithmetic_type(p.image.dtype, [&]<typename A>(A) {
    parallel_for(p.image.planes * p.y.size, p.x.size * p.image.inner * p.x.taps * p.y.taps,
                 [&](i64 begin, i64 end) { fold_rows<A>(p, windows, image, begin, end); });
  });
}

}  // namespace bt::cpu::BT_ISA
