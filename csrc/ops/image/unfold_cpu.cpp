// Memory-bound: no AVX-512 build.
#include "cpu/write_buffer.h"
#include "ops/image/windows.h"

namespace bt::cpu::BT_ISA {
namespace {

// For a short row, calling memcpy costs as much as copying.
BT_FN void copy_bytes(char* to, const char* from, i64 n) {
  constexpr i64 kPiece = sizeof(Vec<float>);
  if (n < kPiece) return copy_few<kPiece / 2, 2>(to, from, int(n));
  if (n > 1024) {
    std::memcpy(to, from, n);
    return;
  }
  for (i64 i = 0; i + kPiece < n; i += kPiece)
    store(reinterpret_cast<float*>(to + i), load(reinterpret_cast<const float*>(from + i)));
  std::memcpy(to + n - kPiece, from + n - kPiece, kPiece);
}

// What the rows of one tap share: the windows for which it is inside the image, and the pixel, or -1, for each other
// one.
class TapColumns {
 public:
  explicit TapColumns(const WindowParams& p)
      : p_(p), edges_(min(p.x.count, max<i64>(p.x.before, 0) + max<i64>(p.x.padded - p.x.before - p.x.size, 0))) {}

  void choose(i64 tap) {
    const auto reaching = [&](i64 position) {
      return min(max<i64>(signed_ceil_div(position - tap, p_.x.stride), 0), p_.x.count);
    };
    inside_ = {reaching(p_.x.before), reaching(p_.x.before + p_.x.size)};
    shift_ = tap - p_.x.before;
    count_ = 0;
    for (const Interval side : {Interval{0, inside_.first}, Interval{inside_.end, p_.x.count}}) {
      for (i64 o = side.first; o < side.end; ++o)
        edges_[count_++] = {o, source_pixel(p_.x, p_.border, o * p_.x.stride + tap)};
    }
  }

  // T only has the elements' size.
  template <typename T>
  BT_FN void unfold(const T* from, T* to) const {
    const i64 inner = p_.image.inner, stride = p_.x.stride, first = inside_.first, end = inside_.end, shift = shift_;
    if (stride == 1 && end > first) {
      copy_bytes(reinterpret_cast<char*>(to + first * inner),
                 reinterpret_cast<const char*>(from + (first + shift) * inner), (end - first) * inner * sizeof(T));
    } else if (stride == 2) {
      for (i64 o = first; o < end; ++o) to[o] = from[2 * o + shift];
    } else {
      for (i64 o = first; o < end; ++o) to[o] = from[o * stride + shift];
    }
    for (const Edge *edge = edges_, *last = edge + count_; edge < last; ++edge) {
      if (inner == 1) {
        to[edge->window] = edge->pixel < 0 ? T() : from[edge->pixel];
      } else if (edge->pixel < 0) {
        std::memset(to + edge->window * inner, 0, inner * sizeof(T));
      } else {
        std::memcpy(to + edge->window * inner, from + edge->pixel * inner, inner * sizeof(T));
      }
    }
  }

 private:
  struct Edge {
    i64 window, pixel;
  };

  const WindowParams& p_;
  const Scratch<Edge> edges_;
  Interval inside_ = {};
  i64 shift_ = 0, count_ = 0;
};

template <typename T>
void unfold_as(const WindowParams& p, const T* image, T* windows) {
  const i64 row_size = p.x.count * p.image.inner;
  parallel_for(p.image.planes * p.windows.height, row_size, [&](i64 row, i64 end) {
    TapColumns columns(p);
    for (i64 chosen = -1; row < end;) {
      const i64 index = fast_div(row, p.windows.height), within = row - index * p.windows.height;
      const i64 tap = fast_div(within, p.y.count), tap_y = fast_div(tap, p.x.taps),
                image_row = p.x.size * p.image.inner;
      if (tap != chosen) columns.choose((chosen = tap) % p.x.taps);
      const T* plane = image + pixel_offset(p.image, index, 0, 0);
      T* to = windows + row * row_size;
      for (i64 o = within - tap * p.y.count; o < p.y.count && row < end; ++o, ++row, to += row_size) {
        const i64 y = source_pixel(p.y, p.border, o * p.y.stride + tap_y);
        if (y < 0) {
          std::memset(to, 0, row_size * sizeof(T));
        } else {
          columns.unfold(plane + y * image_row, to);
        }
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
  const i64 low = max<i64>(-p.x.before, 0), total = (low + max(p.x.padded, p.x.before + p.x.size)) * inner;
  const Scratch<A> sums(total + kLanes<A>), staging(row_size + kLanes<A>);
  A *padded = sums + low * inner, *own = padded + p.x.before * inner;
  WriteBuffer<A> out(image, p.image.dtype, image_row);
  for (i64 row = begin; row < end; ++row) {
    const i64 plane = fast_div(row, p.y.size), y = row - plane * p.y.size;
    fill<A>(sums, round_up(total, kLanes<A>), 0);
    for (int side = 0; side < 3; ++side) {
      const Interval positions = positions_of_pixel(p.y, p.border, y, side);
      for (i64 position = positions.first; position < positions.end; ++position) {
        const Interval over = windows_over(p.y, position);
        for (i64 o = over.first; o < over.end; ++o) {
          for (i64 tap = 0; tap < p.x.taps; ++tap) {
            const i64 from = ((position - o * p.y.stride) * p.x.taps + tap) * p.y.count + o;
            const void* data = advance(windows, p.windows.dtype, pixel_offset(p.windows, plane, from, 0));
            add_to(padded + tap, p.x.stride, read_row<A>(data, p.windows.dtype, 1, row_size, staging), row_size);
          }
        }
      }
    }
    const auto fold_in = [&](Interval ends) {
      for (i64 position = ends.first; position < ends.end && p.border != kZeros; ++position)
        add_to(own + source_pixel(p.x, p.border, position) * inner, 1, padded + position * inner, inner);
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
  if (size == 2) {
    run(u16());
  } else if (size == 4) {
    run(u32());
  } else {
    run(u64());
  }
}

void fold(const WindowParams& p, const void* windows, void* image) {
  with_arithmetic_type(p.image.dtype, [&]<typename A>(A) {
    parallel_for(p.image.planes * p.y.size, p.x.size * p.image.inner * p.x.taps * p.y.taps,
                 [&](i64 begin, i64 end) { fold_rows<A>(p, windows, image, begin, end); });
  });
}

}  // namespace bt::cpu::BT_ISA
