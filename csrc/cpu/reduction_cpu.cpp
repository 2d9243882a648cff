// Cuts a call of the line engine into tiles. An operand that a loop can take as it lies is handed over; the others pass
// through buffers.
#include <algorithm>

#include "cpu/convert.h"
#include "cpu/reduction_loops.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

i64 lane_stride(const LineParams& p, const LineOperand& t) { return p.across ? t.stride[0] : t.step; }

// Whether a loop for this dtype could take every operand as it lies, but for those that are uniform.
bool lies_ready(const LineParams& p, const LineLoops& loops, DType dtype) {
  const auto ready = [&](const LineOperand& t) { return t.dtype == dtype && lane_stride(p, t) == 1; };
  return std::all_of(p.out, p.out + loops.outputs, ready) &&
         std::all_of(p.in, p.in + loops.inputs,
                     [&](const LineOperand& t) { return ready(t) || (loops.inputs > 1 && lane_stride(p, t) == 0); });
}

// One thread's share of a call.
template <typename A>
class Walker {
 public:
  Walker(const LineParams& p, const LineLoops& loops, void* const* data, DType storage, i64 most_lines)
      : p_(p),
        loops_(loops),
        data_(data),
        storage_(storage),
        room_(round_up(most_lines * p.chunk + kLanes<A>, kLanes<A>)),
        memory_(room_ * buffers_needed()) {
    A* next = memory_;
    for (int k = 0; k < loops.inputs; ++k)
      inputs_[k].values = is_ready(p.in[k]) ? nullptr : std::exchange(next, next + room_);
    for (int k = 0; k < loops.outputs; ++k)
      outputs_[k] = is_ready(p.out[k]) ? nullptr : std::exchange(next, next + room_);
    for (int k = 0; k < loops.constants; ++k) tile_.given[k] = constants_[k];
    for (int k = 0; k < loops.results; ++k) tile_.result[k] = results_[k];
    tile_.kept = next;
  }

  void run(i64 outer, i64 line, i64 lines, i64 chunk) {
    const i64 position = chunk * p_.chunk, length = lesser(p_.chunk, p_.length - position);
    const i64 rows = p_.across ? length : lines, columns = p_.across ? lines : length;
    const i64 middle = outer % p_.size[1], last = outer / p_.size[1];
    const auto corner = [&](int slot, const LineOperand& t, i64 own, i64 along) {
      const i64 at = t.first + own * t.stride[0] + middle * t.stride[1] + last * t.stride[2] + along * t.step;
      return Block{advance(data_[slot], t.dtype, at), t.dtype, t.stride[0], t.step};
    };
    const auto block = [&](int slot, const LineOperand& t) {
      const Block found = corner(slot, t, line, position);
      return p_.across ? found.transposed() : found;
    };
    constexpr int kGiven = kLineInputs, kOut = kGiven + kLineConstants, kResult = kOut + kLineOutputs;

    for (int k = 0; k < loops_.inputs; ++k) hand_over(k, block(k, p_.in[k]), rows, columns);
    for (int k = 0; k < loops_.constants; ++k) {
      const LineOperand& t = p_.given[k];
      const i64 first = line / t.group, count = (line + lines - 1) / t.group - first + 1;
      read(t, corner(kGiven + k, t, first, 0).transposed(), 1, count, constants_[k]);
      for (i64 set = count - 1, end = lines; t.group > 1 && set >= 0; --set) {
        const i64 begin = greater<i64>((first + set) * t.group - line, 0);
        std::fill(constants_[k] + begin, constants_[k] + std::exchange(end, begin), A(constants_[k][set]));
      }
    }
    for (int k = 0; k < loops_.outputs; ++k) {
      const Block to = block(kOut + k, p_.out[k]);
      tile_.out[k] = outputs_[k] ? outputs_[k] : const_cast<void*>(to.data);
      tile_.out_pitch[k] = outputs_[k] ? columns : to.stride;
    }
    tile_.lines = lines, tile_.length = length, tile_.position = position;
    (p_.across ? loops_.across : loops_.along)[storage_ == kBF16 ? 2 : storage_ == kF64](p_, tile_);

    for (int k = 0; k < loops_.outputs; ++k) {
      if (outputs_[k] && p_.out[k].dtype != kAbsent) scatter(outputs_[k], rows, columns, block(kOut + k, p_.out[k]));
    }
    for (int k = 0; k < loops_.results; ++k) {
      if (p_.result[k].dtype != kAbsent)
        scatter(results_[k], 1, lines, corner(kResult + k, p_.result[k], line, chunk).transposed());
    }
  }

 private:
  // What it holds is remembered, because a weight is met again and again.
  struct Buffer {
    A* values;
    const void* source;
    i64 rows = -1, columns = 0;
  };

  bool is_ready(const LineOperand& t) const { return t.dtype == storage_ && lane_stride(p_, t) == 1; }

  int buffers_needed() const {
    int count = (loops_.style & kKeeps) != 0;
    for (int k = 0; k < loops_.inputs; ++k) count += !is_ready(p_.in[k]);
    for (int k = 0; k < loops_.outputs; ++k) count += !is_ready(p_.out[k]);
    return count;
  }

  static void read(const LineOperand& t, const Block& from, i64 rows, i64 columns, A* to) {
    t.dtype == kAbsent ? void(std::fill_n(to, rows * columns, number_as(A(), t.number)))
                       : gather(from, rows, columns, to);
  }

  void hand_over(int k, Block from, i64 rows, i64 columns) {
    Buffer& buffer = inputs_[k];
    const bool repeats = from.stride == 0;
    tile_.uniform[k] = loops_.inputs > 1 && from.step == 0 && columns > 0;
    tile_.in[k] = buffer.values ? buffer.values : from.data;
    tile_.in_pitch[k] = !buffer.values || repeats ? from.stride : tile_.uniform[k] ? 1 : columns;
    if (!buffer.values || rows * columns == 0) return;
    if (repeats) rows = 1;
    if (tile_.uniform[k]) from = from.transposed(), columns = std::exchange(rows, 1);
    if (buffer.source == from.data && buffer.rows == rows && buffer.columns == columns) return;
    read(p_.in[k], from, rows, columns, buffer.values);
    buffer = {buffer.values, from.data, rows, columns};
  }

  const LineParams& p_;
  const LineLoops& loops_;
  void* const* const data_;
  const DType storage_;  // of the loop that is used
  const i64 room_;
  const Scratch<A> memory_;
  LineTile tile_;
  Buffer inputs_[kLineInputs] = {};
  A* outputs_[kLineOutputs];
  alignas(64) A constants_[kLineConstants][kMostTileLines + kLanes<A>],
      results_[kLineResults][kMostTileLines + kLanes<A>];
};

}  // namespace

void walk_lines(const LineParams& p, const LineLoops& loops, void* const* data) {
  const DType storage = p.arithmetic == kF32 && loops.reads_bf16 && lies_ready(p, loops, kBF16) ? kBF16 : p.arithmetic;
  // Along the lines a tile that is converted fits in L1, if a line does. Across them, tiles are of one width, and many
  // if they are long.
  const bool ready = lies_ready(p, loops, storage);
  const i64 room = p.across ? (ready && p.chunks > 1 ? 131072 : 65536) : ready ? kGrain : 2048;
  const i64 length = greater<i64>(p.chunk, 1), fitting = room / length;
  // A transposed input is read in squares, so that its cache lines are used whole.
  const auto is_turned = [](const LineOperand& t) { return t.step > 1 && t.stride[0] == 1; };
  const bool turned = length <= kGrain && std::any_of(p.in, p.in + loops.inputs, is_turned);
  const i64 most = greater<i64>(lesser(fitting, kMostTileLines), p.across ? 64 : turned ? 16 : 1);
  const i64 width = p.across ? lesser(round_up(ceil_div(p.size[0], ceil_div(p.size[0], most)), 16), kMostTileLines)
                             : lesser(most, p.size[0]);
  const i64 tiles = ceil_div(p.size[0], width);
  parallel_for(p.size[2] * p.size[1] * p.chunks * tiles, width * length, [&](i64 begin, i64 end) {
    with_arithmetic_type(p.arithmetic, [&]<typename A>(A) {
      Walker<A> walker(p, loops, data, storage, width);
      // In the order of memory: across the lines, a row of tiles is a chunk.
      const i64 inner = p.across ? tiles : p.chunks, middle = p.across ? p.chunks : tiles;
      i64 i = begin % inner, j = begin / inner % middle, outer = begin / inner / middle;
      for (i64 task = begin; task < end; ++task) {
        const i64 line = (p.across ? i : j) * width;
        walker.run(outer, line, lesser(width, p.size[0] - line), p.across ? j : i);
        if (++i == inner) i = 0, ++j;
        if (j == middle) j = 0, ++outer;
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
