// With P the weights, recomputed, F the dropout's factors, G the output's gradient, and the rows' means of means.h:
//
//   dV = (P F)' G     dS = P (F G V' - mean)      dQ = scale dS K     dK = scale dS' Q     dBias = dS
//
// A task owns a panel of one head's keys, whose gradients stay in cache while it goes through the blocks of rows that
// see them. Tasks that add to the same part of dQ or dBias do so in a fixed order. So any number of threads gives the
// same bits, and one long head still keeps them all busy.
#include "cpu/task_order.h"
#include "ops/attention/scores_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

struct Buffers {
  const void *statistics, *grad, *means;
  void *grad_q, *grad_k, *grad_v, *grad_bias;
};

template <typename A>
BT_FN void add_to(A* to, const A* from, i64 n, A factor = 1) {
  for_lanes<A>(n, [=](i64 i, auto count) BT_INLINE {
    store(to + i, math::fma(load(from + i), Vec<A>(factor), load(to + i, count)), count);
  });
}

template <typename A>
class Panel {
  using V = Vec<A>;

 public:
  Panel(const AttentionGradientParams& g, const AttentionInputs& in, const Buffers& to, const Head& h, Range keys)
      : g(g), in(in), to(to), h(h), first(keys.begin), count(keys.end - keys.begin) {
    const Slot slot = key_slot(p, in, h, first);
    read_block<A>(key_block(in.k, p.k, h, slot), count, qk.size, k, qk.pitch);
    if (qk.paired()) qk.read_keys(key_block(in.k, p.k, h, slot), count, paired_k);
    gv.read_keys(key_block(in.v, p.v, h, slot), count, v);
    fill<A>(grad_k, count * qk.pitch, 0);
    fill<A>(grad_v, count * gv.pitch, 0);
  }

  void visit(RowBlock<A>& rows) {
    bool begun = false;
    for (i64 tile = 0; tile < count; tile += kKeys) {
      Visibility visible;
      rows.find_visible(first + tile, int(min<i64>(kKeys, count - tile)), visible);
      if (visible.count == 0) continue;
      if (!std::exchange(begun, true)) begin(rows);
      step(rows, tile + visible.skipped, visible);
    }
    if (begun) end(rows);
  }

  void write() const {
    if (qk.paired()) scale_values<A>(grad_k, count * qk.pitch, value_of<A>(p.scale));
    for (i64 j = 0; j < count; ++j) {
      write_row<A>(grad_k + j * qk.pitch, qk.size, advance(to.grad_k, g.k.dtype, key_offset(g.k, h, first + j)),
                   g.k.dtype);
      write_row<A>(grad_v + j * gv.pitch, gv.size, advance(to.grad_v, g.v.dtype, key_offset(g.v, h, first + j)),
                   g.v.dtype);
    }
  }

 private:
  void begin(RowBlock<A>& rows) {
    rows.read(qk, row_memory, q);
    read_rows<A>(p, to.grad, g.grad, h, rows.first, rows.count, gv.size, 1, grad, gv.pitch);
    for (A* array : {shift, inverse, mean}) fill<A>(array, kRows, 0);
    for (int i = 0; i < rows.count; ++i) {
      const i64 number = row_number(p, h, rows.first + i);
      shift[i] = static_cast<const A*>(to.statistics)[2 * number];
      inverse[i] = static_cast<const A*>(to.statistics)[2 * number + 1];
      mean[i] = static_cast<const A*>(to.means)[number];
    }
    gv.to_lanes(grad, rows.count, grad_lanes);
    fill<A>(grad_q, rows.count * qk.pitch, 0);
    fill<A>(grad_terms, (p.grid_h + p.grid_w) * kRows, 0);
  }

  // For the visible keys of one tile, which start at the panel's key j.
  void step(const RowBlock<A>& rows, i64 j, const Visibility& visible) {
    const int n = visible.count;
    A *weights = tiles, *grad_scores = tiles + kTile, *softcap_slope = tiles + 2 * kTile, *factors = tiles + 3 * kTile;
    rows.score(qk, (qk.paired() ? paired_k : k) + j * qk.pitch, first + j, visible, weights, softcap_slope);
    gv.multiply(v + j * gv.pitch, n, grad_lanes, rows.count, grad_scores);
    const bool drops = p.dropout_bits > 0;
    if (drops) rows.dropout_factors(first + j, n, factors);
    for (int i = 0; i < rows.lanes; i += kLanes<A>) {
      const V row_shift = load(shift + i), row_inverse = load(inverse + i), row_mean = load(mean + i);
      for (int at = i; at < n * kRows; at += kRows) {
        const V weight = math::exp_of_negative(load(weights + at) - row_shift) * row_inverse;
        const V grad_weight = drops ? load(grad_scores + at) * load(factors + at) : load(grad_scores + at);
        store(weights + at, drops ? weight * load(factors + at) : weight);
        store(grad_scores + at, math::select(weight == V(0), V(0), weight * (grad_weight - row_mean)));
      }
    }
    multiply<A>({n, gv.size, rows.count, weights, kRows, 1, grad, gv.pitch, grad_v + j * gv.pitch, gv.pitch, true});

    if (g.bias.dtype != kAbsent) add_to_bias(rows, first + j, n, grad_scores, weights);
    if (p.softcap.value > 0) {
      rows.for_scores(n, [=](i64 at, int) BT_INLINE {
        const V value = load(grad_scores + at);
        store(grad_scores + at, math::select(value == V(0), V(0), value * load(softcap_slope + at)));
      });
    }
    multiply<A>({n, qk.size, rows.count, grad_scores, kRows, 1, q, qk.pitch, grad_k + j * qk.pitch, qk.pitch, true});

    const A* keys = k + j * qk.pitch;
    if (visible.any != (u64(1) << n) - 1) {
      std::memcpy(seen_k, keys, n * qk.pitch * sizeof(A));
      zero_unseen<A>(seen_k, qk.pitch, n, visible.any);
      keys = seen_k;
    }
    multiply<A>({rows.count, qk.size, n, grad_scores, 1, kRows, keys, qk.pitch, grad_q, qk.pitch, true});
  }

  void add_to_bias(const RowBlock<A>& rows, i64 first_key, int n, const A* grad_scores, A* staging) {
    if (p.grid_w > 0) {
      return rows.for_grid(first_key, n, [&](int j, i64 vertical, i64 horizontal) BT_INLINE {
        add_to<A>(grad_terms + vertical, grad_scores + j * kRows, rows.lanes);
        add_to<A>(grad_terms + horizontal, grad_scores + j * kRows, rows.lanes);
      });
    }
    read_block<A>({grad_scores, DTypeOf<A>::value, 1, kRows}, rows.count, n, staging, kKeys);
    for (int i = 0; i < rows.count; ++i)
      add_to(static_cast<A*>(to.grad_bias) + score_offset(p, g.bias, h, rows.first + i, first_key), staging + i * kKeys,
             n);
  }

  void end(const RowBlock<A>& rows) {
    for (int i = 0; i < rows.count; ++i) {
      A* target = static_cast<A*>(to.grad_q) + row_offset(p, g.q, h, rows.first + i);
      add_to<A>(target, grad_q + i * qk.pitch, qk.size, value_of<A>(p.scale));
    }
    if (p.grid_w == 0 || g.bias.dtype == kAbsent) return;
    A* target = static_cast<A*>(to.grad_bias);
    rows.for_terms(g.bias, [&](i64 term, i64 element) BT_INLINE { target[element] += grad_terms[term]; });
  }

  static constexpr int kTile = kKeys * kRows;

  const AttentionGradientParams& g;
  const AttentionParams& p = g.call;
  const AttentionInputs& in;
  const Buffers& to;
  const Head& h;
  const i64 first, count;
  const Features<A> qk{p.head_size, p.q.dtype, p.k.dtype}, gv{p.value_size, g.grad.dtype, p.v.dtype};

  // The panel's.
  const Scratch<A> k{count * qk.pitch}, paired_k{qk.paired() * count * qk.pitch}, v{count * gv.pitch};
  const Scratch<A> grad_k{count * qk.pitch}, grad_v{count * gv.pitch};
  // A block of rows'.
  const Scratch<A> row_memory{RowBlock<A>::memory_size(p, qk)}, q{kRows * qk.pitch}, grad_q{kRows * qk.pitch};
  const Scratch<A> grad{kRows * gv.pitch}, grad_lanes{kRows * gv.pitch}, grad_terms{(p.grid_h + p.grid_w) * kRows};
  alignas(64) A shift[kRows], inverse[kRows], mean[kRows];
  // A tile's.
  const Scratch<A> tiles{4 * kTile}, seen_k{kKeys * qk.pitch};
};

// How many heads back the last one is that adds to the same part of dBias, or 0 if there is none.
i64 bias_shared_with(const AttentionGradientParams& g, const Head& h) {
  if (g.bias.dtype == kAbsent) return 0;
  const bool by_heads = g.bias.stride[1] == 0, by_batch = g.bias.stride[0] == 0;
  if (by_heads && h.index > 0) return 1;
  return by_batch && h.b > 0 ? (by_heads ? 1 : g.call.kv_heads) : 0;
}

}  // namespace

void attend_backward(const AttentionGradientParams& g, BT_ATTENTION_INPUTS, const void* statistics, const void* grad,
                     const void* means, void* grad_q, void* grad_k, void* grad_v, void* grad_bias) {
  const AttentionParams& p = g.call;
  const AttentionInputs in = BT_GATHER_INPUTS;
  const Buffers buffers = {statistics, grad, means, grad_q, grad_k, grad_v, grad_bias};
  // K, V and their gradients take about 400 KB.
  const i64 width = kKeys * max(2, min(1024 / (p.head_size + p.value_size), 8));
  const i64 heads = p.batch * p.kv_heads, tasks = ceil_div(p.keys, width) * heads;
  const TaskOrder order(tasks);

  // All heads' first panels go first: they are the longest under a causal mask, and they never wait for dQ.
  parallel_tasks(tasks, p.queries * p.group * min(p.keys, width), [&](i64 task) {
    const TaskOrder::Task ordered(order, task);
    const Head h = head_of(p, in, task % heads / p.kv_heads, task % p.kv_heads);
    const Range keys = clipped(task / heads * width, (task / heads + 1) * width, h.keys);
    if (keys.begin == keys.end) return;
    const Range seeing = seeing_rows(p, h, keys.begin, keys.end - 1);
    const i64 back = bias_shared_with(g, h);
    with_arithmetic_type(p.q.dtype, [&]<typename A>(A) {
      Panel<A> panel(g, in, buffers, h, keys);
      // From the last rows: with a window, the panel before this one begins where this one ends.
      for (i64 block = ceil_div(seeing.end, kRows) - 1; block >= seeing.begin / kRows; --block) {
        RowBlock<A> rows(p, in, h, block * kRows);
        if (rows.reach.begin < keys.begin) ordered.wait_for(task - heads, block);
        if (back > 0) ordered.wait_for(task - back, block);
        panel.visit(rows);
        ordered.pass(block);
      }
      panel.write();
    });
  });
}

}  // namespace bt::cpu::BT_ISA
