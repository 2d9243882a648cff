// Cuts a pointwise call into tiles. An operand that already has the loop's dtype and a unit step is used in place; the
// others are converted through buffers that fit in L1.
#include "cpu/convert.h"
#include "cpu/pointwise_loops.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

// One thread's share of a call. The functor computes in A.
template <typename A>
class TileWorker {
 public:
  TileWorker(const PointwiseParams& p, const PointwiseLoops& loops) : p_(p), loops_(loops) {
    // Rows too short for vectors are joined, so an input is then uniform only if it is so across rows too.
    joined_ = p.size[0] < kShortest && p.dims > 1;
    storage_ = p.out[0].dtype;
    bool direct = !joined_ && storage_ <= kI64 && loops.by_dtype[storage_];
    for (int k = 0; k < loops.inputs; ++k) {
      const PointwiseOperand& t = p.in[k];
      tile_.uniform[k] = loops.inputs > 1 && t.stride[0] == 0 && (!joined_ || t.stride[1] == 0);
      direct &= tile_.uniform[k] || (t.dtype == storage_ && t.stride[0] == 1);
      transposed_ |= t.stride[0] > 1 && t.stride[1] == 1;
    }
    for (int k = 0; k < loops.outputs; ++k) direct &= p.out[k].dtype == storage_ && p.out[k].stride[0] == 1;
    direct &= (storage_ == kF16 || storage_ == kBF16 ? kF32 : storage_) == DTypeOf<A>::value;
    if (!direct) storage_ = DTypeOf<A>::value;
    only_moves_ = loops.only_moves && !direct && p.in[0].dtype != kAbsent;
    // A transposed input is read in squares, each of whose cache lines is used whole, or several if it has few rows.
    const i64 squares = transposed_ ? max<i64>(kPiece / kSquare / p.size[1], 1) : kPiece / kSquare;
    max_columns_ = direct ? p.size[0] : min(p.size[0], squares * kSquare);
    max_rows_ = direct ? kPiece : kPiece / max_columns_;
  }

  // Elements `begin` to `end`, in the order of the params' dimensions.
  void walk(const void* const* in, void* const* out, i64 begin, i64 end) {
    i64 index[kPointwiseDims] = {};
    for (i64 d = 0, rest = begin; d < p_.dims; rest /= p_.size[d++]) index[d] = rest % p_.size[d];
    const auto corner = [&](const void* data, const PointwiseOperand& t) {
      i64 at = t.first;
      for (int d = 0; d < p_.dims; ++d) at += index[d] * t.stride[d];
      return Block{advance(data, t.dtype, at), t.dtype, t.stride[1], t.stride[0]};
    };
    while (begin < end) {
      const i64 columns = min(p_.size[0] - index[0], end - begin);
      const i64 rows = columns == p_.size[0] && p_.dims > 1 ? min(p_.size[1] - index[1], (end - begin) / columns) : 1;
      for (int k = 0; k < loops_.inputs; ++k) from_[k] = corner(in[k], p_.in[k]);
      for (int k = 0; k < loops_.outputs; ++k) to_[k] = corner(out[k], p_.out[k]);
      for (i64 row = 0; row < rows; row += max_rows_) {
        for (i64 column = 0; column < columns; column += max_columns_)
          run_tile(row, column, min(max_rows_, rows - row), min(max_columns_, columns - column));
      }
      begin += rows * columns;
      index[0] = 0;
      index[1] += rows - 1;
      for (int d = 1; d < p_.dims && ++index[d] == p_.size[d]; ++d) index[d] = 0;
    }
  }

 private:
  static constexpr i64 kPiece = 4096 / sizeof(A), kShortest = 24, kSquare = 32;

  struct Buffer {
    alignas(64) A values[kPiece + 64 / sizeof(A)];
    // Where the values came from, so that a broadcast input is converted only once.
    const void* source;
    i64 rows = 0, columns = 0;
  };

  bool usable_in_place(const Block& block, i64 rows, i64 columns) const {
    return block.dtype == storage_ && block.step == 1 && (!joined_ || rows == 1 || block.stride == columns);
  }

  const A* stage(int k, const Block& from, i64 rows, i64 columns) {
    Buffer& buffer = inputs_[k];
    if (buffer.rows == rows && buffer.columns == columns && buffer.source == from.data) return buffer.values;
    if (from.dtype == kAbsent) {
      std::fill_n(buffer.values, rows * columns, number_as(A(), p_.in[k].number));
    } else {
      gather(from, rows, columns, buffer.values);
    }
    buffer.source = from.data;
    buffer.rows = rows;
    buffer.columns = columns;
    return buffer.values;
  }

  void move_tile(const Block& from, const Block& to, i64 rows, i64 columns) {
    const auto is_buffer_like = [&](const Block& b) {
      return b.dtype == storage_ && b.step == 1 && (rows == 1 || b.stride == columns);
    };
    // Gathering fills whole vectors.
    if (is_buffer_like(to) && columns % 16 == 0)
      return gather(from, rows, columns, static_cast<A*>(const_cast<void*>(to.data)));
    scatter(is_buffer_like(from) ? static_cast<const A*>(from.data) : stage(0, from, rows, columns), rows, columns, to);
  }

  void run_tile(i64 row, i64 column, i64 rows, i64 columns) {
    // The hardware prefetcher cannot follow the writes to so many rows.
    if (transposed_ && rows > 4) prefetch_rows(to_[0].at(row, column + 2 * columns), rows, columns);
    if (only_moves_) return move_tile(from_[0].at(row, column), to_[0].at(row, column), rows, columns);
    for (int k = 0; k < loops_.inputs; ++k) {
      const Block from = from_[k].at(row, column);
      const bool repeats = from.stride == 0 && (tile_.uniform[k] || !joined_);
      if (tile_.uniform[k]) {
        tile_.in[k] = stage(k, from.transposed(), 1, repeats ? 1 : rows);
        tile_.in_pitch[k] = !repeats;
      } else if (usable_in_place(from, rows, columns)) {
        tile_.in[k] = from.data;
        tile_.in_pitch[k] = from.stride;
      } else {
        tile_.in[k] = stage(k, from, repeats ? 1 : rows, columns);
        tile_.in_pitch[k] = repeats ? 0 : columns;
      }
    }
    for (int k = 0; k < loops_.outputs; ++k) {
      const bool in_place = usable_in_place(to_[k], rows, columns);
      tile_.out[k] = in_place ? const_cast<void*>(to_[k].at(row, column).data) : outputs_[k];
      tile_.out_pitch[k] = in_place ? to_[k].stride : columns;
    }
    tile_.rows = joined_ ? 1 : rows;
    tile_.columns = joined_ ? rows * columns : columns;
    loops_.by_dtype[storage_](p_, tile_);
    for (int k = 0; k < loops_.outputs; ++k) {
      if (tile_.out[k] == outputs_[k]) scatter(outputs_[k], rows, columns, to_[k].at(row, column));
    }
  }

  const PointwiseParams& p_;
  const PointwiseLoops& loops_;
  DType storage_;  // of the loop that is used
  bool joined_, only_moves_, transposed_ = false;
  i64 max_rows_, max_columns_;
  Block from_[kPointwiseInputs], to_[kPointwiseOutputs];
  Tile tile_;
  Buffer inputs_[kPointwiseInputs];
  alignas(64) A outputs_[kPointwiseOutputs][kPiece];
};

}  // namespace

void pointwise_tiles(const PointwiseParams& p, const PointwiseLoops& loops, const void* const* in, void* const* out) {
  // A thread's share is a multiple of this many elements, so that no two write to one cache line.
  constexpr i64 kUnit = 64;
  const i64 count = p.rows * p.size[0];
  parallel_for(ceil_div(count, kUnit), kUnit, [&](i64 first, i64 last) {
    const i64 begin = first * kUnit, end = min(last * kUnit, count);
    switch (p.arithmetic) {
      case kF32: return TileWorker<float>(p, loops).walk(in, out, begin, end);
      case kF64: return TileWorker<double>(p, loops).walk(in, out, begin, end);
      case kI32: return TileWorker<int>(p, loops).walk(in, out, begin, end);
      default: return TileWorker<i64>(p, loops).walk(in, out, begin, end);
    }
  });
}

}  // namespace bt::cpu::BT_ISA
