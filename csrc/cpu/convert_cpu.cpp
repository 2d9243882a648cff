#include "cpu/convert.h"

#include "common/convert.h"

namespace bt::cpu::BT_ISA {
namespace {

template <typename Body>
BT_FN void with_real_type(DType dtype, Body&& body) {
  switch (dtype) {
    case kI64: return body(i64{});
    case kI32: return body(int{});
    case kI16: return body(short{});
    case kI8: return body(int8_t{});
    case kU8: return body(u8{});
    case kBool: return body(b8{});
    default: return with_storage_type(dtype, body);
  }
}

// Whether cpu/block.h converts between these, in vectors.
template <typename A>
bool is_stored_form(DType dtype) {
  return dtype == DTypeOf<A>::value || (std::is_same_v<A, float> && (dtype == kF16 || dtype == kBF16));
}

// One colour of a photograph. Nothing past its last byte is read.
void every_third_byte(const u8* from, i64 count, float* __restrict to) {
  i64 i = 0;
#if defined(BT_X86_VECTORS)
  constexpr int kZeros = ~0xff;
  const __m256i places = _mm256_setr_epi32(0, 3, 6, 9, 6, 9, 12, 15) | _mm256_set1_epi32(kZeros);
  for (; i + 8 <= count; i += 8) {
    const auto at = [=](int byte) { return reinterpret_cast<const __m128i*>(from + 3 * i + byte); };
    _mm256_storeu_ps(to + i, _mm256_cvtepi32_ps(_mm256_shuffle_epi8(_mm256_loadu2_m128i(at(6), at(0)), places)));
  }
#endif
  for (; i < count; ++i) to[i] = from[3 * i];
}

}  // namespace

template <typename A>
void gather(const Block& from, i64 rows, i64 columns, A* __restrict to) {
  if (rows > 1 && from.stride == columns * from.step) return gather(from, 1, rows * columns, to);
  if constexpr (std::is_floating_point_v<A>) {
    const bool in_vectors = from.step == 1 || (from.stride == 1 && rows > 1 && columns % kLanes<A> == 0);
    if (in_vectors && is_stored_form<A>(from.dtype)) return read_block(from, rows, columns, to, columns);
  }
  with_real_type(from.dtype, [&]<typename T>(T) {
    for (i64 row = 0, step = from.step; row < rows; ++row, to += columns) {
      const T* source = static_cast<const T*>(from.data) + row * from.stride;
      if (step == 1) {
        for (i64 i = 0; i < columns; ++i) to[i] = from_storage(A(), source[i]);
      } else if (std::is_same_v<T, u8> && std::is_same_v<A, float> && step == 3) {
        every_third_byte(reinterpret_cast<const u8*>(source), columns, reinterpret_cast<float*>(to));
      } else {
        for (i64 i = 0; i < columns; ++i, source += step) to[i] = from_storage(A(), *source);
      }
    }
  });
}

template <typename A>
void scatter(const A* __restrict from, i64 rows, i64 columns, const Block& to) {
  if (rows > 1 && to.stride == columns * to.step) return scatter(from, 1, rows * columns, to);
  if constexpr (std::is_floating_point_v<A>) {
    if (is_stored_form<A>(to.dtype)) {
      for (i64 row = 0; row < rows; ++row)
        write_row(from + row * columns, columns, const_cast<void*>(to.at(row, 0).data), to.dtype, to.step);
      return;
    }
  }
  with_real_type(to.dtype, [&]<typename T>(T) {
    const i64 step = to.step, stride = to.stride, count = columns;
    T* target = static_cast<T*>(const_cast<void*>(to.data));
    for (const A *source = from, *end = from + rows * count; source < end; source += count, target += stride) {
      if (step == 1) {
#pragma GCC unroll 4  // for the conversions that have no vector instruction
        for (i64 i = 0; i < count; ++i) target[i] = to_storage(T(), source[i]);
      } else {
        for (i64 i = 0; i < count; ++i) target[i * step] = to_storage(T(), source[i]);
      }
    }
  });
}

template void gather(const Block&, i64, i64, float*);
template void scatter(const float*, i64, i64, const Block&);
template void gather(const Block&, i64, i64, double*);
template void scatter(const double*, i64, i64, const Block&);
template void gather(const Block&, i64, i64, int*);
template void scatter(const int*, i64, i64, const Block&);
template void gather(const Block&, i64, i64, i64*);
template void scatter(const i64*, i64, i64, const Block&);

}  // namespace bt::cpu::BT_ISA
