// Products with a packed weight that equal dequantising it first, to rounding. No more than a panel is ever expanded.
#include "ops/quant/decode_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

// One row of x against n rows of the weight, which go from their blocks straight into the sums.
template <QType kType>
void fused_dots(const float* x, const u8* weight, const Packed& w, i64 n, float* out) {
  for_four_streams(weight, w.stride, n, [&](const u8* const* rows, i64 column, i64 spacing) {
    Vec<float> sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
    for (i64 b = 0; b < w.columns / block_values(kType); ++b) {
      BlockScales scales[4];
      BT_UNROLL_GROUPS
      for (int j = 0; j < 4; ++j) {
        prefetch_block<kType>(rows[j] + b * block_bytes(kType));
        scales[j] = block_scales<kType>(rows[j] + b * block_bytes(kType));
      }
      // A lane is broadcast from memory for free, and from a register by a shuffle.
      if constexpr (kType >= kQ4_K) asm("" : "+m"(scales));
      _Pragma("GCC unroll 2") for (int g = 0; g < kGroupsOf<kType>; ++g) {
        const float* group = x + b * block_values(kType) + g * kGroupSize;
        BT_UNROLL_GROUPS
        for (int j = 0; j < 4; ++j) {
          for_group_values<kType>(rows[j] + b * block_bytes(kType), scales[j], g,
                                  [&](int i, Vec<float> values)
                                      BT_INLINE { sums[j] = math::fma(values, load(group + i), sums[j]); });
        }
      }
    }
    for (int j = 0; j < 4; ++j) out[column + j * spacing] = sum_lanes(sums[j]);
  });
}

void few_rows(const PackedLinearParams& p, const Block& x, const u8* weight, const PackedEpilogue& finish) {
  const Packed& w = p.weight;
  const Scratch<float> rows(p.rows * w.columns);
  read_block<float>(x, p.rows, w.columns, rows, w.columns);
  const auto compute = [&](i64 column, i64 n, float* sums, i64 pitch) {
    const u8* first = weight + column * w.stride;
    if (p.rows == 1) return with_qtype(w.type, [&](auto type) { fused_dots<type.value>(rows, first, w, n, sums); });
    const Scratch<float> four(4 * w.columns);
    for (i64 j = 0; j < n; j += 4) {
      const i64 count = min<i64>(4, n - j);
      for (i64 i = 0; i < count; ++i)
        dequantize_row(w.type, first + (j + i) * w.stride, 0, w.columns, four + i * w.columns);
      dots<float>({p.rows, count, w.columns, rows, w.columns, {four, kF32, w.columns, 1}, sums + j, pitch, 0});
    }
  };
  stream_columns<float>(p.rows, w.rows, w.columns, compute, finish);
}

// Up to this many rows of a gradient, unpacking outweighs multiplying, and a panel is too narrow to hold a block.
constexpr i64 kFewGradientRows = 48;

void few_rows_backward(const PackedLinearParams& p, const Block& x, const u8* weight, const PackedEpilogue& finish) {
  constexpr i64 kWidth = 256, kDepth = 16;
  const Packed& w = p.weight;
  const i64 pitch = round_up(w.rows, kLanes<float>);
  const Scratch<float> rows(p.rows * pitch);
  read_block<float>(x, p.rows, w.rows, rows, pitch);
  parallel_for(ceil_div(w.columns, kWidth), kWidth * w.rows, [&](i64 begin, i64 end) {
    const i64 first = begin * kWidth, n = min(end * kWidth, w.columns) - first;
    const Scratch<float> values(kDepth * kWidth), sums(p.rows * n), stretch(p.rows * n);
    fill<float>(sums, p.rows * n, 0);
    for (i64 k = 0; k < w.rows; k += kDepth) {
      const i64 depth = min(kDepth, w.rows - k);
      for (i64 j = 0; j < n; j += kWidth) {
        const i64 count = min(kWidth, n - j);
        for (i64 i = 0; i < depth; ++i)
          dequantize_row(w.type, weight + (k + i) * w.stride, first + j, count, values + i * kWidth);
        multiply<float>({p.rows, count, depth, rows + k, pitch, 1, values, kWidth, stretch + j, n, k % 256 > 0});
      }
      // A long sum of short ones stays accurate.
      if ((k + depth) % 256 > 0 && k + depth < w.rows) continue;
      for (i64 i = 0; i < p.rows * n; i += kLanes<float>) store(sums + i, load(sums + i) + load(stretch + i));
    }
    for (i64 row = 0; row < p.rows; ++row) finish(row, first, n, sums + row * n);
  });
}

}  // namespace

void PackedEpilogue::operator()(i64 row, i64 column, i64 n, float* sums) const {
  constexpr i64 kPiece = 256;
  alignas(64) float staging[kPiece];
  const auto combine = [&](const void* data, const Operand& t, auto operation) {
    for (i64 first = 0; data && first < n; first += kPiece) {
      const i64 length = min(kPiece, n - first);
      const float* values =
          read_row(advance(data, t.dtype, (column + first) * t.step), t.dtype, t.step, length, staging);
      for_lanes<float>(length, [&](i64 i, auto count) BT_INLINE {
        store(sums + first + i, operation(load(sums + first + i, count), load(values + i, count)), count);
      });
    }
  };
  combine(scales, p.scales, [](Vec<float> a, Vec<float> b) { return a * b; });
  combine(bias, p.bias, [](Vec<float> a, Vec<float> b) { return a + b; });
  write_row(sums, n, advance(y, p.y.dtype, offset(p.y, row) + column * p.y.step), p.y.dtype, p.y.step);
}

void packed_linear(const PackedLinearParams& p, const void* x, const u8* weight, const void* scales, const void* bias,
                   void* y) {
  const Packed& w = p.weight;
  const Block left = matrix(x, p.x);
  const PackedEpilogue finish = {p, scales, bias, y};
  if (w.type == kInt8) return gemm<float>(p.rows, w.rows, w.columns, left, {weight, kI8, w.stride, 1}, finish);
  if (p.rows <= 2 * kDotRows) return few_rows(p, left, weight, finish);

  const auto load_left = [&](i64 row, i64 count, i64 k, i64 depth, float* to, i64 pitch) {
    read_block(left.at(row, k), count, depth, to, pitch);
  };
  const auto load_right = [&](i64 row, i64 count, i64 k, i64 depth, float* to, i64 pitch) {
    load_transposed(count, depth, to, pitch, [&](i64 i, float* values) {
      dequantize_row(w.type, weight + (row + i) * w.stride, k, depth, values);
    });
  };
  gemm<float>({p.rows, w.rows, w.columns, load_left, load_right, finish});
}

// The weight's rows run along the depth here, so a panel is slices of them, with nothing to transpose.
void packed_backward(const PackedLinearParams& p, const void* x, const u8* weight, const void* scales, const void*,
                     void* y) {
  const Packed& w = p.weight;
  const Block left = matrix(x, p.x);
  const PackedEpilogue finish = {p, nullptr, nullptr, y};
  if (w.type != kInt8 && p.rows <= kFewGradientRows) return few_rows_backward(p, left, weight, finish);
  const auto load_left = [&](i64 row, i64 count, i64 k, i64 depth, float* to, i64 pitch) {
    read_block(left.at(row, k), count, depth, to, pitch);
    if (w.type != kInt8) return;
    const Scratch<float> factors(round_up(depth, kLanes<float>));
    read_block<float>(Block{scales, p.scales.dtype, 0, p.scales.step}.at(0, k), 1, depth, factors, 0);
    for (float* values = to; values < to + count * pitch; values += pitch) {
      for (i64 i = 0; i < depth; i += kLanes<float>) store(values + i, load(values + i) * load(factors + i));
    }
  };
  const auto load_right = [&](i64 column, i64 count, i64 k, i64 depth, float* to, i64 pitch) {
    if (w.type == kInt8) return read_block(Block{weight, kI8, w.stride, 1}.at(k, column), depth, count, to, pitch);
    for (i64 i = 0; i < depth; ++i) dequantize_row(w.type, weight + (k + i) * w.stride, column, count, to + i * pitch);
  };
  gemm<float>({p.rows, w.columns, w.rows, load_left, load_right, finish});
}

}  // namespace bt::cpu::BT_ISA
