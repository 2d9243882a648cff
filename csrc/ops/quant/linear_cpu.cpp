// Products with a packed weight that equal dequantising it first, to rounding. No more than a panel is ever expanded.
#include "cpu/lanes.h"
#include "ops/quant/decode_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

// Calls use(k, values) for each column k of a half group. zero times a scale is exact, and so are the values.
template <typename Use>
BT_FN void for_values(const LaneGroup& group, int h, float zero, Use&& use) {
  const Floats scale = group.scale[h], shift = multiply_add(scale, splat(-zero), group.min[h]);
  unrolled<16>([&](auto k) BT_INLINE {
    use(k, multiply_add(to_floats(byte_of_words<k % 4>(group.codes[4 * h + k / 4])), scale, shift));
  });
}

// The rows of x whose sums stay in registers while a value is expanded once for all of them.
constexpr int kFusedRows = kRegisters >= 32 ? 16 : kRegisters >= 16 ? 8 : 2;

// Beyond this many rows, expanding a panel for the GEMM costs less than expanding each value several times.
constexpr i64 kFewRows = 2 * kFusedRows;

// Adds the products of a slab. x has its rows' halves of a group side by side.
template <int kRows>
void add_slab(const LaneGroup* groups, i64 count, float zero, const float* x, i64 x_rows, float* sums, i64 pitch) {
  constexpr int kChains = kRows <= 2 ? 4 : kRows <= 4 ? 2 : 1;  // independent sums hide an instruction's latency
  Floats chains[kRows][kChains] = {};
  for (i64 half = 0; half < 2 * count; ++half, x += 16 * x_rows) {
    for_values(groups[half / 2], half % 2, zero, [&](int k, Floats values) BT_INLINE {
      BT_UNROLLED
      for (int r = 0; r < kRows; ++r)
        chains[r][k % kChains] = multiply_add(values, splat(x[16 * r + k]), chains[r][k % kChains]);
    });
  }
  unrolled<kRows>([&](int r) BT_INLINE {
    unrolled<kChains - 1>([&](int i) BT_INLINE { chains[r][0] += chains[r][i + 1]; });
    write(sums + r * pitch, read<Floats>(sums + r * pitch) + chains[r][0]);
  });
}

void few_rows(const PackedLinearParams& p, const Block& x, const u8* weight, const PackedEpilogue& finish) {
  const Packed& w = p.weight;
  const i64 count = w.columns / kGroupSize, height = ceil_div(p.rows, ceil_div(p.rows, kFusedRows));
  const float zero = float(format_of(w.type).zero);
  const Scratch<float> halves(p.rows * w.columns);
  for (i64 row = 0; row < p.rows; ++row)
    read_block<float>({x.at(row, 0).data, x.dtype, 16 * x.step, x.step}, 2 * count, 16, halves + 16 * row, 16 * p.rows);

  const auto compute = [&](i64, i64, i64 column, i64 n, float* sums, i64 pitch) {
    for (i64 j = 0; j < n; j += kWidth) {
      const u8* first = weight + (column + j) * w.stride;
      const LaneRows rows = lane_rows(first, w.stride, n - j);
      for (i64 row = 0; row < p.rows; ++row) write(sums + row * pitch + j, Floats{});
      for (i64 g = 0; g < count; g += kSlabGroups) {
        const i64 slab = min<i64>(kSlabGroups, count - g);
        LaneGroup groups[kSlabGroups];
        decode_groups(w.type, rows, first + kWidth * w.stride, g, slab, groups);
        for (i64 row = 0; row < p.rows; row += height) {
          with_constant<kFusedRows>(min(height, p.rows - row), [&](auto m) {
            add_slab<m>(groups, slab, zero, halves + g * kGroupSize * p.rows + 16 * row, p.rows, sums + row * pitch + j,
                        pitch);
          });
        }
      }
    }
  };
  for_row_blocks(p.rows, compute, finish);
}

// Q8_0's codes need no decoding, so for one row of x it is cheaper to read them in place, with lanes along the depth.
void one_row_by_q8_0(const PackedLinearParams& p, const Block& x, const u8* weight, const PackedEpilogue& finish) {
  constexpr BlockFormat kFormat = format_of(kQ8_0);
  const Packed& w = p.weight;
  const Scratch<float> values(w.columns);
  read_block<float>(x, 1, w.columns, values, w.columns);
  const auto compute = [&](i64 first, i64 n, float* out, i64) {
    for_four_streams(weight + first * w.stride, w.stride, n, [&](const u8* const* rows, i64 column, i64 spacing) {
      Vec<float> sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
      for (i64 k = 0, at = 0; k < w.columns; k += kGroupSize, at += kFormat.bytes) {
        BT_UNROLLED
        for (int j = 0; j < 4; ++j) {
          __builtin_prefetch(rows[j] + at + kPrefetchBytes);
          const int8_t* codes = reinterpret_cast<const int8_t*>(rows[j] + at + kFormat.codes_at);
          Vec<float> dot = load(codes) * load(values + k);
          BT_UNROLLED
          for (int i = kWidth; i < kGroupSize; i += kWidth) dot = math::fma(load(codes + i), load(values + k + i), dot);
          sums[j] = math::fma(dot, Vec<float>(read_half(rows[j] + at)), sums[j]);
        }
      }
      for (int j = 0; j < 4; ++j) out[column + j * spacing] = sum_lanes(sums[j]);
    });
  };
  stream_columns<float>(1, w.rows, w.columns, compute, finish);
}

// Fills a panel of the GEMM, to[k * pitch + i], from n rows of the weight.
void expand_panel(const Packed& w, const u8* first, i64 n, i64 k, i64 depth, float* to, i64 pitch) {
  const float zero = float(format_of(w.type).zero);
  for (i64 j = 0; j < n; j += kWidth) {
    const LaneRows rows = lane_rows(first + j * w.stride, w.stride, n - j);
    for (i64 done = 0; done < depth; done += kSlabValues) {
      const i64 slab = min<i64>(kSlabValues, depth - done) / kGroupSize;
      LaneGroup groups[kSlabGroups];
      decode_groups(w.type, rows, nullptr, (k + done) / kGroupSize, slab, groups);
      for (i64 half = 0; half < 2 * slab; ++half) {
        float* corner = to + (done + 16 * half) * pitch + j;
        for_values(groups[half / 2], half % 2, zero,
                   [&](int i, Floats values) BT_INLINE { write(corner + i * pitch, values); });
      }
    }
  }
}

// `count` values from `first` on, of n rows of the weight.
void expand_rows(const Packed& w, const u8* top, i64 n, i64 first, i64 count, Panels to) {
  for (i64 i = 0; i < n; i += kWidth, to.data += kWidth * to.pitch)
    dequantize_rows(w.type, lane_rows(top + i * w.stride, w.stride, n - i), min<i64>(kWidth, n - i), first, count, to);
}

// Up to this many rows of a gradient, unpacking outweighs multiplying, and a panel is too narrow to hold a block.
constexpr i64 kFewGradientRows = 48;

void few_rows_backward(const PackedLinearParams& p, const Block& x, const u8* weight, const PackedEpilogue& finish) {
  constexpr i64 kDepth = 16;
  const Packed& w = p.weight;
  const i64 pitch = round_up(w.rows, kLanes<float>);
  const Scratch<float> rows(p.rows * pitch);
  read_block<float>(x, p.rows, w.rows, rows, pitch);
  parallel_for(ceil_div(w.columns, kSlabValues), kSlabValues * w.rows, [&](i64 begin, i64 end) {
    const i64 first = begin * kSlabValues, n = min(end * kSlabValues, w.columns) - first;
    const Scratch<float> values(kDepth * kSlabValues), sums(p.rows * n), stretch(p.rows * n);
    fill<float>(sums, p.rows * n, 0);
    for (i64 k = 0; k < w.rows; k += kDepth) {
      const i64 depth = min(kDepth, w.rows - k);
      for (i64 j = 0; j < n; j += kSlabValues) {
        const i64 count = min<i64>(kSlabValues, n - j);
        expand_rows(w, weight + k * w.stride, depth, first + j, count, {values, kSlabValues, kSlabValues, 0});
        multiply<float>({p.rows, count, depth, rows + k, pitch, 1, values, kSlabValues, stretch + j, n, k % 256 > 0});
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
  alignas(64) float staging[2][kPiece];
  for (i64 first = 0; (scales || bias) && first < n; first += kPiece) {
    const i64 length = min(kPiece, n - first);
    const auto piece_of = [&](const void* data, const Operand& t, float* room) -> const float* {
      return data ? read_row(advance(data, t.dtype, (column + first) * t.step), t.dtype, t.step, length, room)
                  : nullptr;
    };
    const float *factors = piece_of(scales, p.scales, staging[0]), *addends = piece_of(bias, p.bias, staging[1]);
    for_lanes<float>(length, [=](i64 i, auto count) BT_INLINE {
      Vec<float> v = load(sums + first + i, count);
      if (factors) v = v * load(factors + i, count);
      store(sums + first + i, addends ? v + load(addends + i, count) : v, count);
    });
  }
  write_row(sums, n, advance(y, p.y.dtype, offset(p.y, row) + column * p.y.step), p.y.dtype, p.y.step);
}

void for_row_blocks(i64 height, c10::function_ref<void(i64, i64, i64, i64, float*, i64)> compute,
                    const PackedEpilogue& finish) {
  constexpr i64 kPitch = 256 + 16;
  const i64 m = finish.p.rows, n = finish.p.weight.rows, panels = ceil_div(n, kPanelColumns);
  // A task is a panel of a block. The last block may be short, so the threads share out single rows of panels.
  const auto task_at = [&](i64 unit) {
    const i64 block = unit / (height * panels);
    return block * panels + unit % (height * panels) / std::clamp<i64>(m - block * height, 1, height);
  };
  const i64 cost = (4 + height) * kPanelColumns * finish.p.weight.columns / (8 * height);
  parallel_for(m * panels, cost, [&](i64 first, i64 last) {
    const i64 begin = task_at(first), end = task_at(last);
    const Scratch<float> sums(height * kPitch);
    for (i64 task = begin; task < end;) {
      const i64 top = task / panels * height, rows = min(height, m - top), column = task % panels * kPanelColumns;
      const i64 count = min(min(kPitch / kPanelColumns, end - task) * kPanelColumns, n - column);
      compute(top, rows, column, count, sums, kPitch);
      for (i64 row = 0; row < rows; ++row) finish(top + row, column, count, sums + row * kPitch);
      task += ceil_div(count, kPanelColumns);
    }
  });
}

void packed_linear(const PackedLinearParams& p, const void* x, const u8* weight, const void* scales, const void* bias,
                   void* y) {
  const Packed& w = p.weight;
  const Block left = matrix(x, p.x);
  const PackedEpilogue finish = {p, scales, bias, y};
  if (w.type == kInt8) return gemm<float>(p.rows, w.rows, w.columns, left, {weight, kI8, w.stride, 1}, finish);
  if (p.rows == 1 && w.type == kQ8_0) return one_row_by_q8_0(p, left, weight, finish);
  if (p.rows == 1) {
    const Scratch<float> staging(w.columns);
    if (one_row_by_digits(read_row<float>(x, p.x.dtype, p.x.step, w.columns, staging), weight, finish)) return;
  }
  if (p.rows <= kFewRows) return few_rows(p, left, weight, finish);

  const auto load_left = [&](i64 row, i64 count, i64 k, i64 depth, float* to, i64 pitch) {
    read_block(left.at(row, k), count, depth, to, pitch);
  };
  const auto load_right = [&](i64 row, i64 count, i64 k, i64 depth, float* to, i64 pitch) {
    expand_panel(w, weight + row * w.stride, count, k, depth, to, pitch);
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
    expand_rows(w, weight + k * w.stride, depth, column, count, {to, pitch, pitch, kSlabDepth<float> * pitch});
  };
  gemm<float>(
      {p.rows, w.columns, w.rows, load_left, load_right, finish, Product::plain, /*whole_slabs=*/w.type != kInt8});
}

}  // namespace bt::cpu::BT_ISA
