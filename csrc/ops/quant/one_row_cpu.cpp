// The exact product of one row of x with a tuned type. Codes go from registers straight into the sum, and the scale and
// the min are applied once for each group, so a weight costs a shuffle, a conversion and a multiply-add.
#include "cpu/rows.h"
#include "ops/quant/decode_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

// The products with kWidth rows of the weight. `sums` has x's sum for each part of a group that has its own min.
template <QType kType>
Floats lane_products(const Packed& w, const u8* first, i64 n, const float* x, const float* sums) {
  constexpr int kBytes = block_bytes(kType), kScales = format_of(kType).scales, kSteps = 8 / kScales;
  constexpr u8 kZero = format_of(kType).zero;
  const LaneRows rows = lane_rows(first, w.stride, n);
  Floats of_codes = {}, of_mins = {};
  for (i64 start = 0, end = w.columns / block_values(kType) * kBytes; start < end; start += kBytes) {
    prefetch_rows_after<kBytes>(first + kWidth * w.stride, start);
    for_groups<kType>(rows, start, [&](const LaneGroup& group) BT_INLINE {
      unrolled<kScales>([&](auto h) BT_INLINE {
        Floats chains[2];
        unrolled<4 * kSteps>([&](auto k) BT_INLINE {
          const Words codes = Words(Bytes(group.codes[h * kSteps + k / 4]) - kZero);
          const Floats values = to_floats(byte_to_top<k % 4>(codes)), factor = splat(*x++);
          chains[k % 2] = k < 2 ? values * factor : multiply_add(values, factor, chains[k % 2]);
          keep_in_register(chains[k % 2]);
        });
        of_codes = multiply_add((chains[0] + chains[1]) * 0x1p-24f, group.scale[h], of_codes);
        if (format_of(kType).has_min) of_mins = multiply_add(group.min[h], splat(*sums++), of_mins);
      });
    });
  }
  return of_codes + of_mins;
}

}  // namespace

bool one_row_product(const float* x, const u8* weight, const PackedEpilogue& finish) {
  const Packed& w = finish.p.weight;
  Floats (*kernel)(const Packed&, const u8*, i64, const float*, const float*) = nullptr;
  with_qtype(w.type, [&](auto type) {
    if constexpr (is_unrolled(type.value) && type.value != kQ8_0) kernel = lane_products<type.value>;
  });
  // A group's sum is up to 2^36 times its largest x.
  const auto magnitudes = [=](i64 i, auto count) BT_INLINE { return load(x + i, count).abs(); };
  if (!kernel || !(reduce_row<Max, float>(w.columns, magnitudes) < 0x1p90f)) return false;

  const i64 length = kGroupSize / format_of(w.type).scales, count = format_of(w.type).has_min ? w.columns / length : 0;
  const Scratch<float> sums(count);
  for (i64 i = 0; i < count; ++i)
    sums[i] = reduce_row<Sum, float>(length, [=](i64 j, auto n) BT_INLINE { return load(x + i * length + j, n); });

  const auto compute = [&](i64, i64, i64 column, i64 n, float* out, i64) {
    for (i64 j = 0; j < n; j += kWidth) write(out + j, kernel(w, weight + (column + j) * w.stride, n - j, x, sums));
  };
  for_row_blocks(1, compute, finish);
  return true;
}

}  // namespace bt::cpu::BT_ISA
