// The pairs are sorted by expert. A task gathers one expert's rows, and multiplies them by a stretch of its weight.
#include "ops/linear/experts_cpu.h"

#include "cpu/gemm.h"
#include "ops/quant/quant.h"

namespace bt::cpu::BT_ISA {
namespace {

class SortedPairs {
 public:
  BT_FN SortedPairs(const Pairs& pairs, const void* experts)
      : pairs_(pairs), order_(pairs.count), starts_(pairs.experts + 3) {
    // Counting two places on leaves each expert's start one place on, and placing its pairs moves that to its end.
    for (i64 e = 0; e < pairs.experts + 3; ++e) starts_[e] = 0;
    for (i64 i = 0; i < pairs.count; ++i) ++starts_[read_index(experts, pairs.dtype, i) + 2];
    for (i64 e = 2; e < pairs.experts + 3; ++e) starts_[e] += starts_[e - 1];
    for (i64 i = 0; i < pairs.count; ++i) order_[starts_[read_index(experts, pairs.dtype, i) + 1]++] = i;
  }

  BT_FN i64 load(i64 expert) const { return starts_[expert + 1] - starts_[expert]; }
  BT_FN const i64* of(i64 expert) const { return order_ + starts_[expert]; }

  // Copies the rows of `count` pairs to a dense matrix of their dtype.
  BT_FN void gather(const void* data, const PairRows& t, const i64* pairs, i64 count, i64 first, i64 width,
                    u8* to) const {
    const DType dtype = t.rows.dtype;
    for (i64 i = 0; i < count && width > 0; ++i) {
      const i64 row = t.by_token ? pairs[i] / pairs_.choices : pairs[i];
      copy_row(advance(data, dtype, offset(t.rows, row) + first * t.rows.step), dtype, t.rows.step, width,
               to + i * width * size_of(dtype), dtype, 1);
    }
  }

  // Calls body(expert, first, count) for stretches of each chosen expert's `width` outputs, which are cut at multiples
  // of `unit`. A busier expert is cut into more, so that every thread has several of about the same cost.
  void share_out(i64 width, i64 unit, i64 depth, c10::function_ref<void(i64, i64, i64)> body) const {
    constexpr i64 kRowsOfReading = 6;  // reading a weight takes as long as multiplying it by so many rows
    const auto cost_of = [&](i64 e) { return load(e) > 0 ? load(e) + kRowsOfReading : 0; };
    i64 total = 0;
    for (i64 e = 0; e < pairs_.experts; ++e) total += cost_of(e);
    if (total == 0) return;

    struct Task {
      i64 expert, first, count;
    };
    const i64 wanted = 4 * thread_count();
    const Scratch<Task> tasks(pairs_.experts + wanted);
    i64 count = 0;
    for (i64 e = 0; e < pairs_.experts; ++e) {
      if (load(e) == 0) continue;
      const i64 stretch = round_up(ceil_div(width, ceil_div(wanted * cost_of(e), total)), unit);
      for (i64 first = 0; first < width; first += stretch) tasks[count++] = {e, first, min(stretch, width - first)};
    }
    parallel_tasks(count, total * width * depth / (8 * max<i64>(count, 1)),
                   [&](i64 i) { body(tasks[i].expert, tasks[i].first, tasks[i].count); });
  }

 private:
  const Pairs& pairs_;
  const Scratch<i64> order_, starts_;
};

WeightView weight_of(const GroupedLinearParams& p, i64 expert) {
  const auto moved = [&](const void* data, i64 bytes) {
    return data ? static_cast<const u8*>(data) + expert * bytes : nullptr;
  };
  WeightView w = p.first;
  w.data = moved(w.data, p.strides.weight);
  w.scales = moved(w.scales, p.strides.scales);
  w.bias = moved(w.bias, p.strides.bias);
  return w;
}

// As multiply_rows(), but by `count` columns of a packed weight, which are whole blocks.
void multiply_columns(const WeightView& w, const RowProduct& job) {
  PackedLinearParams p = {
      job.m, w.packed, {{job.x_pitch}, 1, job.x_dtype, 0}, w.scales_operand, {}, {{job.y_pitch}, 1, kF32, 0}};
  p.weight.columns = job.count;
  const i64 start = job.first / block_values(w.packed.type) * block_bytes(w.packed.type);
  packed_backward(p, job.x, static_cast<const u8*>(w.data) + start, w.scales, nullptr, job.y);
}

}  // namespace

void grouped_linear(const GroupedLinearParams& p, const void* experts, const void* x, void* y) {
  constexpr i64 kMaxRows = 384, kMaxColumns = 2048;  // which bound the scratch memory
  const SortedPairs sorted(p.pairs, experts);
  const DType dtype = p.x.rows.dtype;
  const i64 depth = p.x.width, width = p.transposed ? p.first.packed.columns : p.first.packed.rows;
  for (i64 i = 0; i < sorted.load(p.pairs.experts); ++i)
    std::memset(advance(y, dtype, sorted.of(p.pairs.experts)[i] * width), 0, width * size_of(dtype));

  sorted.share_out(width, p.transposed ? 256 : 4 * kLanes<float>, depth, [&](i64 expert, i64 first, i64 count) {
    const WeightView weight = weight_of(p, expert);
    const i64 load = sorted.load(expert), height = ceil_div(load, ceil_div(load, kMaxRows));
    const i64 pitch = round_up(min(count, kMaxColumns), kLanes<float>);
    const Scratch<u8> rows(height * depth * size_of(dtype));
    const Scratch<float> sums(height * pitch);
    for (i64 top = 0; top < load; top += height) {
      const i64 *pairs = sorted.of(expert) + top, m = min(height, load - top);
      sorted.gather(x, p.x, pairs, m, 0, depth, rows);
      for (i64 column = first; column < first + count; column += kMaxColumns) {
        const i64 n = min(kMaxColumns, first + count - column);
        (p.transposed ? multiply_columns : multiply_rows)(
            weight, {rows, dtype, m, depth, column, n, sums, pitch, p.int8_activations});
        for (i64 i = 0; i < m; ++i) write_row(sums + i * pitch, n, advance(y, dtype, pairs[i] * width + column), dtype);
      }
    }
  });
}

void grouped_outer(const GroupedOuterParams& p, const void* experts, const void* a, const void* b, void* y) {
  const SortedPairs sorted(p.pairs, experts);
  const i64 height = p.a.width, width = p.b.width;
  parallel_for(p.pairs.experts, height * width, [&](i64 begin, i64 end) {
    for (i64 e = begin; e < end; ++e) {
      if (sorted.load(e) == 0)
        std::memset(advance(y, p.dtype, e * height * width), 0, height * width * size_of(p.dtype));
    }
  });
  sorted.share_out(height, 4 * kTileRows, width, [&](i64 expert, i64 first, i64 count) {
    const i64 load = sorted.load(expert);
    const Scratch<u8> left(load * count * size_of(p.a.rows.dtype)), right(load * width * size_of(p.b.rows.dtype));
    sorted.gather(a, p.a, sorted.of(expert), load, first, count, left);
    sorted.gather(b, p.b, sorted.of(expert), load, 0, width, right);
    const Block left_block = {left, p.a.rows.dtype, 1, count}, right_block = {right, p.b.rows.dtype, 1, width};
    // Always by the same driver, so that the order of a sum does not depend on how the rows were shared out.
    const auto load_left = [&](i64 row, i64 rows, i64 k, i64 depth, float* to, i64 pitch) {
      read_block(left_block.at(row, k), rows, depth, to, pitch);
    };
    const auto load_right = [&](i64 column, i64 columns, i64 k, i64 depth, float* to, i64 pitch) {
      read_block(right_block.at(column, k).transposed(), depth, columns, to, pitch);
    };
    const auto finish = [&](i64 row, i64 column, i64 n, float* sums) {
      write_row(sums, n, advance(y, p.dtype, (expert * height + first + row) * width + column), p.dtype);
    };
    gemm<float>({count, width, load, load_left, load_right, finish});
  });
}

}  // namespace bt::cpu::BT_ISA
