// A thread keeps the same panels of the weights through all steps, and walks them back and forth: where they do not fit
// its cache, those that it read last are still there. A forward panel is the four gates of one vector of units, so its
// sums finish those units, and a step needs one barrier.
#include "ops/recurrent/lstm.h"

#include "cpu/gemm.h"

namespace bt::cpu::BT_ISA {
namespace {

template <typename A>
constexpr i64 kWidth = kGates * kLanes<A>;

// sums[kRows, kWidth] += a[kRows, depth] panel[depth, kWidth]. Meanwhile it prefetches the memory at `ahead`.
template <int kRows, typename A>
__attribute__((noinline)) void panel_tile(const A* a, i64 pitch, i64 depth, const A* panel, A* sums, const char* ahead,
                                          i64 pace) {
  Vec<A> sum[kRows * kGates];
  BT_UNROLLED
  for (int i = 0; i < kRows * kGates; ++i) sum[i] = Vec<A>(0);
  for (; depth > 0; --depth, ++a, panel += kWidth<A>, ahead += pace) {
    __builtin_prefetch(ahead, 0, 2);
    Vec<A> right[kGates];
    BT_UNROLLED
    for (int i = 0; i < kRows * kGates; ++i) {
      if (i < kGates) right[i] = load(panel + i * kLanes<A>);
      sum[i] = math::fma(Vec<A>(a[i / kGates * pitch]), right[i % kGates], sum[i]);
    }
  }
  BT_UNROLLED
  for (int i = 0; i < kRows * kGates; ++i) store(sums + i * kLanes<A>, load(sums + i * kLanes<A>) + sum[i]);
}

// A slab of the panel stays in L1 for all the rows, while the next panel comes into L2.
template <typename A>
void add_panel_product(i64 rows, const A* a, i64 pitch, i64 depth, const A* panel, const A* next, A* sums) {
  constexpr i64 kRowBytes = kWidth<A> * sizeof(A), kSlab = 24576 / kRowBytes;
  const i64 tiles = ceil_div(rows, kDotRows), pace = min<i64>(64, ceil_div(kRowBytes, tiles));
  const char* ahead = reinterpret_cast<const char*>(next);
  for (i64 k = 0; k < depth; k += kSlab) {
    const i64 slab = min(kSlab, depth - k);
    for (i64 tile = 0, row = 0; tile < tiles; ++tile, ahead += pace * slab) {
      const i64 height = (rows - row) / (tiles - tile);
      with_constant<kDotRows>(height, [&](auto m) {
        panel_tile<m.value>(a + row * pitch + k, pitch, slab, panel + k * kWidth<A>, sums + row * kWidth<A>, ahead,
                            pace);
      });
      row += height;
    }
  }
}

// Calls body(panel, next, first row, rows) for every panel and band of rows, on all threads.
template <typename Body>
void for_panels(i64 panels, i64 rows, i64 panel_size, bool backwards, Body&& body) {
  const i64 bands = ceil_div(rows, 192), band = ceil_div(rows, bands);
  parallel_for(panels * bands, panel_size * max<i64>(band, 4) / 8, [&](i64 begin, i64 end) {
    const auto nth = [=](i64 i) { return backwards ? end - 1 - (i - begin) : i; };
    for (i64 i = begin; i < end; ++i) {
      const i64 task = nth(i), top = task % bands * band;
      if (top < rows) body(task / bands, nth(min(i + 1, end - 1)) / bands, top, min(band, rows - top));
    }
  });
}

// A weight [4 size, depth]. Unless packing it pays, it is read in place, in its own dtype.
template <typename A>
class GateWeights {
 public:
  GateWeights(const Block& weight, i64 size, i64 depth, bool packed)
      : weight_(weight),
        size_(size),
        depth_(depth),
        packed_(packed),
        panels_(packed ? ceil_div(size, kLanes<A>) * panel_size() : 0) {
    parallel_for(packed ? ceil_div(size, kLanes<A>) : 0, panel_size(), [&](i64 begin, i64 end) {
      for (i64 i = begin * kGates; i < end * kGates; ++i) {
        const i64 index = i / kGates, gate = i % kGates;
        read_block(rows_of(index, gate).transposed(), depth, units(index), panel(index) + gate * kLanes<A>, kWidth<A>);
      }
    });
  }

  i64 panel_size() const { return depth_ * kWidth<A>; }
  int units(i64 index) const { return int(min<i64>(kLanes<A>, size_ - index * kLanes<A>)); }

  // The rows of `a` are padded with zeros to whole vectors.
  void add_product(i64 index, i64 next, i64 rows, const A* a, i64 pitch, A* sums) const {
    if (packed_) return add_panel_product(rows, a, pitch, depth_, panel(index), panel(next), sums);
    for (i64 top = 0; top < rows; top += kDotRows) {
      const i64 m = min<i64>(kDotRows, rows - top);
      for (i64 gate = 0; gate < kGates; ++gate) {
        alignas(64) A found[kDotRows * (kLanes<A> + 4)];
        dots<A>({m, units(index), depth_, a + top * pitch, pitch, rows_of(index, gate), found, kLanes<A> + 4, 512});
        for (i64 row = 0; row < m; ++row) {
          A* const to = sums + (top + row) * kWidth<A> + gate * kLanes<A>;
          store(to, load(to) + load(found + row * (kLanes<A> + 4), units(index)));
        }
      }
    }
  }

 private:
  Block rows_of(i64 index, i64 gate) const { return weight_.at(gate * size_ + index * kLanes<A>, 0); }
  A* panel(i64 index) const { return panels_ + index * panel_size(); }

  const Block weight_;
  const i64 size_, depth_;
  const bool packed_;
  const Scratch<A> panels_;
};

template <typename A>
void forward(const LstmParams& p, const void* x, const void* w_ih, const void* w_hh, const A* bias, A* hidden, A* cell,
             void* y, A* gates, A* cells) {
  constexpr i64 kLanes = BT_ISA::kLanes<A>, kWidth = BT_ISA::kWidth<A>;
  const i64 batch = p.batch, size = p.size, panels = ceil_div(size, kLanes), pitch = panels * kLanes;
  const i64 steps = min(p.length, ceil_div<i64>(192, batch)), block = steps * batch,
            x_pitch = round_up(p.inputs, kLanes);
  const bool many = p.length * batch >= 24;
  const GateWeights<A> from_input(matrix(w_ih, p.w_ih), size, p.inputs, many),
      from_hidden(matrix(w_hh, p.w_hh), size, size, many && batch > 2);
  const Scratch<A> inputs(block * x_pitch), sums(panels * block * kWidth), states(2 * batch * pitch);
  read_block<A>({hidden, DTypeOf<A>::value, size, 1}, batch, size, states, pitch);
  fill<A>(states + batch * pitch, batch * pitch, 0);

  const auto finish = [&](i64 t, i64 panel, i64 row, const A* sum, auto count) BT_INLINE {
    const i64 unit = panel * kLanes, token = t * batch + row;
    Vec<A> gate[kGates], c = load(cell + row * size + unit, count);
    for (int i = 0; i < kGates; ++i) gate[i] = load(sum + i * kLanes);
    const Vec<A> h = lstm_cell(gate, c);
    store(cell + row * size + unit, c, count);
    store(states + ((t + 1) % 2 * batch + row) * pitch + unit, h, count);
    with_storage_type<A>(p.y.dtype,
                         [&]<typename T>(T) BT_INLINE { store(static_cast<T*>(y) + token * size + unit, h, count); });
    if (!p.keep) return;
    store(cells + token * size + unit, c, count);
    for (int i = 0; i < kGates; ++i) store(gates + (token * kGates + i) * size + unit, gate[i], count);
  };

  // The inputs of several steps are projected together, into sums that are still in cache when the steps want them.
  for (i64 first = 0; first < p.length; first += steps) {
    const i64 end = min(first + steps, p.length), tokens = (end - first) * batch;
    parallel_for(tokens, p.inputs, [&](i64 top, i64 bottom) {
      read_block(matrix(x, p.x).at(first * batch + top, 0), bottom - top, p.inputs, inputs + top * x_pitch, x_pitch);
    });
    for_panels(panels, tokens, from_input.panel_size(), true, [&](i64 panel, i64 next, i64 top, i64 rows) {
      A* const to = sums + (panel * block + top) * kWidth;
      for (i64 gate = 0; gate < kGates; ++gate) {
        const Vec<A> start = load(bias + gate * size + panel * kLanes, from_input.units(panel));
        for (i64 row = 0; row < rows; ++row) store(to + row * kWidth + gate * kLanes, start);
      }
      from_input.add_product(panel, next, rows, inputs + top * x_pitch, x_pitch, to);
    });
    for (i64 t = first; t < end; ++t) {
      for_panels(panels, batch, from_hidden.panel_size(), (t - first) % 2, [&](i64 panel, i64 next, i64 top, i64 rows) {
        A* const sum = sums + (panel * block + (t - first) * batch + top) * kWidth;
        from_hidden.add_product(panel, next, rows, states + (t % 2 * batch + top) * pitch, pitch, sum);
        for (i64 row = 0; row < rows; ++row) {
          for_lanes<A>(from_hidden.units(panel),
                       [&](i64, auto count) BT_INLINE { finish(t, panel, top + row, sum + row * kWidth, count); });
        }
      });
    }
  }
  for (i64 row = 0; row < batch; ++row)
    std::memcpy(hidden + row * size, states + (p.length % 2 * batch + row) * pitch, size * sizeof(A));
}

// Here a panel is kWidth columns of w_hh.
template <typename A>
void backward(const LstmParams& p, const void* w_hh, const void* grad_y, const A* gates, const A* cells,
              const A* first_cell, A* hidden, A* cell, A* grad_gates) {
  constexpr i64 kWidth = BT_ISA::kWidth<A>;
  const i64 batch = p.batch, size = p.size, depth = kGates * size, panels = ceil_div(size, kWidth),
            panel_size = depth * kWidth;
  const auto units = [=](i64 panel) { return min(kWidth, size - panel * kWidth); };
  const Scratch<A> weights(panels * panel_size);
  parallel_for(panels, panel_size, [&](i64 begin, i64 end) {
    for (i64 panel = begin; panel < end; ++panel) {
      if (units(panel) < kWidth) fill<A>(weights + panel * panel_size, panel_size, 0);
      read_block(matrix(w_hh, p.w_hh).at(0, panel * kWidth), depth, units(panel), weights + panel * panel_size, kWidth);
    }
  });

  // Step -1 only finds the gradient of the first hidden state.
  for (i64 t = p.length - 1; t >= -1; --t) {
    for_panels(panels, batch, panel_size, t & 1, [&](i64 panel, i64 next, i64 top, i64 rows) {
      const i64 column = panel * kWidth, width = units(panel);
      const Scratch<A> sums(rows * kWidth);
      fill<A>(sums, rows * kWidth, 0);
      if (grad_y && t >= 0) read_block<A>(matrix(grad_y, p.y).at(t * batch + top, column), rows, width, sums, kWidth);
      const bool newest = t + 1 == p.length;
      if (!newest)
        add_panel_product<A>(rows, grad_gates + ((t + 1) * batch + top) * depth, depth, depth,
                             weights + panel * panel_size, weights + next * panel_size, sums);
      for (i64 row = top; row < top + rows; ++row) {
        const i64 token = t * batch + row, own = row * size + column;
        for_lanes<A>(width, [&](i64 j, auto count) BT_INLINE {
          Vec<A> grad_hidden = load(sums + (row - top) * kWidth + j);
          if (newest) grad_hidden = grad_hidden + load(hidden + own + j, count);
          if (t < 0) return store(hidden + own + j, grad_hidden, count);
          const A* const after = cells + t * batch * size;
          const A* const before = t > 0 ? after - batch * size : first_cell;
          Vec<A> gate[kGates], grad_cell = load(cell + own + j, count);
          for (int i = 0; i < kGates; ++i) gate[i] = load(gates + token * depth + i * size + column + j, count);
          lstm_cell_backward(gate, load(before + own + j, count), load(after + own + j, count), grad_hidden, grad_cell);
          store(cell + own + j, grad_cell, count);
          for (int i = 0; i < kGates; ++i) store(grad_gates + token * depth + i * size + column + j, gate[i], count);
        });
      }
    });
  }
}

}  // namespace

void lstm(const LstmParams& p, const void* x, const void* w_ih, const void* w_hh, const void* bias, void* hidden,
          void* cell, void* y, void* gates, void* cells) {
  with_arithmetic_type(p.y.dtype, [&]<typename A>(A) {
    forward(p, x, w_ih, w_hh, static_cast<const A*>(bias), static_cast<A*>(hidden), static_cast<A*>(cell), y,
            static_cast<A*>(gates), static_cast<A*>(cells));
  });
}

void lstm_backward(const LstmParams& p, const void* w_hh, const void* grad_y, const void* gates, const void* cells,
                   const void* first_cell, void* hidden, void* cell, void* grad_gates) {
  with_arithmetic_type(p.w_hh.dtype, [&]<typename A>(A) {
    backward(p, w_hh, grad_y, static_cast<const A*>(gates), static_cast<const A*>(cells),
             static_cast<const A*>(first_cell), static_cast<A*>(hidden), static_cast<A*>(cell),
             static_cast<A*>(grad_gates));
  });
}

}  // namespace bt::cpu::BT_ISA
