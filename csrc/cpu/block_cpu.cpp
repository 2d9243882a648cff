#include "cpu/block.h"

#include "cpu/lanes.h"
#include "cpu/pairs.h"

namespace bt::cpu::BT_ISA {
namespace {

// The source's columns are consecutive in memory: transpose squares in registers.
template <typename T, typename A>
void read_transposed(const T* from, i64 step, i64 rows, i64 columns, A* to, i64 pitch) {
  constexpr int n = kLanes<A>;
  for (i64 column = 0; column < columns; column += n) {
    for (i64 row = 0; row < rows; row += n) {
      const T* corner = from + column * step + row;
      A* target = to + row * pitch + column;
      Vec<A> square[n];
      if (row + n <= rows && column + n <= columns) {
        BT_UNROLLED
        for (int i = 0; i < n; ++i) {
          square[i] = load(corner + i * step);
          __builtin_prefetch(corner + (i + n) * step, 0, 2);
        }
        transpose(square);
        BT_UNROLLED
        for (int i = 0; i < n; ++i) store(target + i * pitch, square[i]);
      } else {
        const int height = int(min<i64>(n, rows - row));
        for (int i = 0; i < n; ++i) square[i] = column + i < columns ? load(corner + i * step, height) : Vec<A>(0);
        transpose(square);
        for (int i = 0; i < height; ++i) store(target + i * pitch, square[i]);
      }
    }
  }
}

}  // namespace

template <typename A>
void read_block(const Block& from, i64 rows, i64 columns, A* to, i64 pitch) {
  with_readable_type<A>(from.dtype, [&]<typename T>(T) {
    const T* data = static_cast<const T*>(from.data);
    const i64 stride = from.stride, step = from.step;
    if (step == 1) {
      for (i64 row = 0; row < rows; ++row) {
        const T* source = data + row * stride;
        A* target = to + row * pitch;
        for_lanes<A>(columns, [=](i64 i, auto count) BT_INLINE { store(target + i, load(source + i, count)); });
      }
    } else if (stride == 1 && rows > 1) {
      read_transposed(data, step, rows, columns, to, pitch);
    } else {
      for (i64 row = 0; row < rows; ++row) {
        for (i64 i = 0; i < columns; i += kLanes<A>) {
          T lanes[kLanes<A>] = {};
          const i64 count = min<i64>(kLanes<A>, columns - i);
          for (i64 lane = 0; lane < count; ++lane) lanes[lane] = data[row * stride + (i + lane) * step];
          store(to + row * pitch + i, load(lanes));
        }
      }
    }
  });
}

template <typename A>
void write_row(const A* from, i64 n, void* to, DType dtype, i64 step) {
  with_storage_type<A>(dtype, [&]<typename T>(T) {
    T* target = static_cast<T*>(to);
    if (step == 1) {
      for (; n >= 2 * kLanes<A>; n -= 2 * kLanes<A>, from += 2 * kLanes<A>, target += 2 * kLanes<A>)
        store_both(target, load(from), load(from + kLanes<A>));
      return for_lanes<A>(n, [=](i64 i, auto count) BT_INLINE { store(target + i, load(from + i, count), count); });
    }
    for (i64 i = 0; i < n; i += kLanes<A>) {
      T lanes[kLanes<A>];
      const int count = int(min<i64>(kLanes<A>, n - i));
      store(lanes, load(from + i, count));
      for (int lane = 0; lane < count; ++lane) target[(i + lane) * step] = lanes[lane];
    }
  });
}

template void read_block(const Block&, i64, i64, float*, i64);
template void read_block(const Block&, i64, i64, double*, i64);
template void write_row(const float*, i64, void*, DType, i64);
template void write_row(const double*, i64, void*, DType, i64);

void copy_row(const void* from, DType from_dtype, i64 from_step, i64 n, void* to, DType to_dtype, i64 to_step) {
  if (from_dtype == to_dtype && from_step == 1 && to_step == 1) {
    std::memcpy(to, from, n * size_of(to_dtype));
    return;
  }
  with_arithmetic_type(to_dtype, [&]<typename A>(A) {
    constexpr i64 kPiece = 256;
    alignas(64) A staging[kPiece];
    for (i64 i = 0; i < n; i += kPiece) {
      const i64 count = min(kPiece, n - i);
      const A* values = read_row(advance(from, from_dtype, i * from_step), from_dtype, from_step, count, staging);
      write_row(values, count, advance(to, to_dtype, i * to_step), to_dtype, to_step);
    }
  });
}

}  // namespace bt::cpu::BT_ISA
