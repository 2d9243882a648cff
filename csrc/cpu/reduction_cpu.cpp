// Cuts a reduction into tiles. An operand that already has the loop's dtype and a unit step is used in place; the
// others are converted through buffers.
#include <algorithm>

#include "cpu/convert.h"
#include "cpu/reduction_loops.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

i64 lane_stride(const ReductionParams& p, const ReductionOperand& t) { return p.across ? t.stride[0] : t.step; }

// Whether a loop for this dtype can use every operand in place, except for uniform inputs.
bool usable_in_place(const ReductionParams& p, const ReductionLoops& loops, DType dtype) {
  const auto in_place = [&](const ReductionOperand& t) { return t.dtype == dtype && lane_stride(p, t) == 1; };
  return std::all_of(p.out, p.out + loops.outputs, in_place) &&
         std::all_of(p.in, p.in + loops.inputs, [&](const ReductionOperand& t) {
           return in_place(t) || (loops.inputs > 1 && lane_stride(p, t) == 0);
         });
}

// One thread's share of a call.
template <typename A>
class TileWorker {
 public:
  TileWorker(const ReductionParams& p, const ReductionLoops& loops, void* const* data, DType storage, i64 max_slices)
      : p_(p),
        loops_(loops),
        data_(data),
        storage_(storage),
        buffer_size_(round_up(max_slices * p.chunk + kLanes<A>, kLanes<A>)),
        memory_(buffer_size_ * buffers_needed()) {
    A* next = memory_;
    for (int k = 0; k < loops.inputs; ++k)
      inputs_[k].values = is_in_place(p.in[k]) ? nullptr : std::exchange(next, next + buffer_size_);
    for (int k = 0; k < loops.outputs; ++k)
      outputs_[k] = is_in_place(p.out[k]) ? nullptr : std::exchange(next, next + buffer_size_);
    for (int k = 0; k < loops.slice_inputs; ++k) tile_.slice_in[k] = slice_inputs_[k];
    for (int k = 0; k < loops.results; ++k) tile_.result[k] = results_[k];
    tile_.cached = next;
  }

  void run(i64 outer, i64 slice, i64 slices, i64 chunk) {
    const i64 position = chunk * p_.chunk, length = min(p_.chunk, p_.length - position);
    const i64 rows = p_.across ? length : slices, columns = p_.across ? slices : length;
    const i64 middle = outer % p_.size[1], last = outer / p_.size[1];
    const auto corner = [&](int slot, const ReductionOperand& t, i64 own, i64 along) {
      const i64 at = t.first + own * t.stride[0] + middle * t.stride[1] + last * t.stride[2] + along * t.step;
      return Block{advance(data_[slot], t.dtype, at), t.dtype, t.stride[0], t.step};
    };
    const auto block = [&](int slot, const ReductionOperand& t) {
      const Block found = corner(slot, t, slice, position);
      return p_.across ? found.transposed() : found;
    };
    constexpr int kFirstSliceInput = kReductionInputs, kFirstOutput = kFirstSliceInput + kReductionSliceInputs,
                  kFirstResult = kFirstOutput + kReductionOutputs;

    for (int k = 0; k < loops_.inputs; ++k) bind_input(k, block(k, p_.in[k]), rows, columns);
    for (int k = 0; k < loops_.slice_inputs; ++k) {
      const ReductionOperand& t = p_.slice_in[k];
      const i64 first = slice / t.group, count = (slice + slices - 1) / t.group - first + 1;
      read(t, corner(kFirstSliceInput + k, t, first, 0).transposed(), 1, count, slice_inputs_[k]);
      for (i64 set = count - 1, end = slices; t.group > 1 && set >= 0; --set) {
        const i64 begin = max<i64>((first + set) * t.group - slice, 0);
        std::fill(slice_inputs_[k] + begin, slice_inputs_[k] + std::exchange(end, begin), A(slice_inputs_[k][set]));
      }
    }
    for (int k = 0; k < loops_.outputs; ++k) {
      const Block to = block(kFirstOutput + k, p_.out[k]);
      tile_.out[k] = outputs_[k] ? outputs_[k] : const_cast<void*>(to.data);
      tile_.out_pitch[k] = outputs_[k] ? columns : to.stride;
    }
    tile_.slices = slices;
    tile_.length = length;
    tile_.position = position;
    (p_.across ? loops_.across : loops_.along)[storage_ == kBF16 ? 2 : storage_ == kF64](p_, tile_);

    for (int k = 0; k < loops_.outputs; ++k) {
      if (outputs_[k] && p_.out[k].dtype != kAbsent)
        scatter(outputs_[k], rows, columns, block(kFirstOutput + k, p_.out[k]));
    }
    for (int k = 0; k < loops_.results; ++k) {
      if (p_.result[k].dtype != kAbsent)
        scatter(results_[k], 1, slices, corner(kFirstResult + k, p_.result[k], slice, chunk).transposed());
    }
  }

 private:
  // A converted input. Its source is remembered, so that a broadcast one, such as a weight, is converted only once.
  struct Buffer {
    A* values;
    const void* source;
    i64 rows = -1, columns = 0;
  };

  bool is_in_place(const ReductionOperand& t) const { return t.dtype == storage_ && lane_stride(p_, t) == 1; }

  int buffers_needed() const {
    int count = (loops_.options & kCachesElement) != 0;
    for (int k = 0; k < loops_.inputs; ++k) count += !is_in_place(p_.in[k]);
    for (int k = 0; k < loops_.outputs; ++k) count += !is_in_place(p_.out[k]);
    return count;
  }

  static void read(const ReductionOperand& t, const Block& from, i64 rows, i64 columns, A* to) {
    if (t.dtype == kAbsent) {
      std::fill_n(to, rows * columns, number_as(A(), t.number));
    } else {
      gather(from, rows, columns, to);
    }
  }

  void bind_input(int k, Block from, i64 rows, i64 columns) {
    Buffer& buffer = inputs_[k];
    const bool repeats = from.stride == 0;
    tile_.uniform[k] = loops_.inputs > 1 && from.step == 0 && columns > 0;
    tile_.in[k] = buffer.values ? buffer.values : from.data;
    tile_.in_pitch[k] = !buffer.values || repeats ? from.stride : tile_.uniform[k] ? 1 : columns;
    if (!buffer.values || rows * columns == 0) return;
    if (repeats) rows = 1;
    if (tile_.uniform[k]) {
      from = from.transposed();
      columns = std::exchange(rows, 1);
    }
    if (buffer.source == from.data && buffer.rows == rows && buffer.columns == columns) return;
    read(p_.in[k], from, rows, columns, buffer.values);
    buffer = {buffer.values, from.data, rows, columns};
  }

  const ReductionParams& p_;
  const ReductionLoops& loops_;
  void* const* const data_;
  const DType storage_;  // of the loop that is used
  const i64 buffer_size_;
  const Scratch<A> memory_;
  ReductionTile tile_;
  Buffer inputs_[kReductionInputs] = {};
  A* outputs_[kReductionOutputs];
  alignas(64) A slice_inputs_[kReductionSliceInputs][kMaxTileSlices + kLanes<A>],
      results_[kReductionResults][kMaxTileSlices + kLanes<A>];
};

}  // namespace

void reduction_tiles(const ReductionParams& p, const ReductionLoops& loops, void* const* data) {
  const DType storage =
      p.arithmetic == kF32 && loops.reads_bf16 && usable_in_place(p, loops, kBF16) ? kBF16 : p.arithmetic;
  // With lanes along the slices, a tile that is converted fits in L1, if one slice does. With lanes across them, the
  // tiles have equal widths.
  const bool in_place = usable_in_place(p, loops, storage);
  const i64 tile_elements = p.across ? (in_place && p.chunks > 1 ? 131072 : 65536) : in_place ? kGrain : 2048;
  const i64 length = max<i64>(p.chunk, 1), fitting = tile_elements / length;
  // A transposed input is read in squares, so that its cache lines are used whole.
  const auto is_transposed = [](const ReductionOperand& t) { return t.step > 1 && t.stride[0] == 1; };
  const bool transposed = length <= kGrain && std::any_of(p.in, p.in + loops.inputs, is_transposed);
  const i64 maximum = max<i64>(min(fitting, kMaxTileSlices), p.across ? 64 : transposed ? 16 : 1);
  const i64 width = p.across ? min(round_up(ceil_div(p.size[0], ceil_div(p.size[0], maximum)), 16), kMaxTileSlices)
                             : min(maximum, p.size[0]);
  const i64 tiles = ceil_div(p.size[0], width);
  parallel_for(p.size[2] * p.size[1] * p.chunks * tiles, width * length, [&](i64 begin, i64 end) {
    with_arithmetic_type(p.arithmetic, [&]<typename A>(A) {
      TileWorker<A> worker(p, loops, data, storage, width);
      // Tasks go in the order of memory. With lanes across slices, that is all the tiles of one chunk, and then the
      // next chunk's.
      const i64 inner = p.across ? tiles : p.chunks, middle = p.across ? p.chunks : tiles;
      i64 i = begin % inner, j = begin / inner % middle, outer = begin / inner / middle;
      for (i64 task = begin; task < end; ++task) {
        const i64 slice = (p.across ? i : j) * width;
        worker.run(outer, slice, min(width, p.size[0] - slice), p.across ? j : i);
        if (++i == inner) {
          i = 0;
          ++j;
        }
        if (j == middle) {
          j = 0;
          ++outer;
        }
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
