// One chunk of the delta rule, as products of the GEMM core. The forward and the backward's sweep share it.
#pragma once
#include "cpu/gemm.h"
#include "cpu/lanes.h"
#include "cpu/rows.h"
#include "ops/recurrent/delta.h"

namespace bt::cpu::BT_ISA::delta {

inline constexpr i64 kChunk = kDeltaChunk;

// Rows that have room for a whole number of vectors.
template <typename A>
struct Rows {
  A* data;
  i64 pitch;

  BT_FN A* operator[](i64 row) const { return data + row * pitch; }
  BT_FN Rows from(i64 row) const { return {data + row * pitch, pitch}; }
  BT_FN Block block() const { return {data, DTypeOf<A>::value, pitch, 1}; }
};

template <typename A>
class Buffer {
 public:
  BT_FN Buffer(i64 rows, i64 columns) : pitch_(round_up(columns, kLanes<A>)), memory_(rows * pitch_) {}
  BT_FN Rows<A> rows() const { return {memory_, pitch_}; }

 private:
  i64 pitch_;
  Scratch<A> memory_;
};

// Calls body(i) for the start of each vector of a padded row.
template <typename A, typename Body>
BT_FN void for_vectors(i64 n, Body&& body) {
  for (i64 i = 0; i < n; i += kLanes<A>) body(i);
}

template <typename A>
BT_FN void scale_row(const A* from, A factor, i64 n, A* to) {
  for_vectors<A>(n, [=](i64 i) BT_INLINE { store(to + i, load(from + i) * Vec<A>(factor)); });
}

// to = from + factor * other
template <typename A>
BT_FN void add_row(const A* from, A factor, const A* other, i64 n, A* to) {
  for_vectors<A>(n,
                 [=](i64 i) BT_INLINE { store(to + i, math::fma(Vec<A>(factor), load(other + i), load(from + i))); });
}

template <typename A>
BT_FN A dot(const A* a, const A* b, i64 n) {
  return reduce_row<Sum, A>(n, [=](i64 i, auto count) BT_INLINE { return load(a + i, count) * load(b + i, count); });
}

// c[m, n] (+)= a[m, depth] b[depth, n], and the same for an `a` that is stored [depth, m].
template <typename A>
BT_FN void product(i64 m, i64 n, i64 depth, Rows<A> a, Rows<A> b, Rows<A> c, bool accumulate = false) {
  multiply<A>({m, n, depth, a.data, a.pitch, 1, b.data, b.pitch, c.data, c.pitch, accumulate});
}

template <typename A>
BT_FN void add_transposed_product(i64 m, i64 n, i64 depth, Rows<A> a, Rows<A> b, Rows<A> c) {
  multiply<A>({m, n, depth, a.data, 1, a.pitch, b.data, b.pitch, c.data, c.pitch, true});
}

// The tokens of one head from `token` on, as rows; and a state.
BT_FN Block tokens_of(const void* data, const Operand& t, i64 batch, i64 token, i64 head) {
  return {advance(data, t.dtype, offset(t, batch, token, head)), t.dtype, t.stride[1], t.step};
}

BT_FN Block state_of(const void* data, const Operand& t, i64 sequence, i64 head) {
  return {advance(data, t.dtype, offset(t, sequence, head)), t.dtype, t.stride[2], t.step};
}

// An absent state is zero.
template <typename A>
void read_state(const Block& from, i64 rows, i64 columns, Rows<A> to) {
  if (from.dtype != kAbsent) return read_block(from, rows, columns, to.data, to.pitch);
  for (i64 row = 0; row < rows; ++row) fill<A>(to[row], round_up(columns, kLanes<A>), 0);
}

// `to` is a view of one of the kernel's outputs.
template <typename A>
void write_rows(Rows<A> from, i64 rows, i64 columns, const Block& to) {
  for (i64 row = 0; row < rows; ++row)
    write_row(from[row], columns, const_cast<void*>(to.at(row, 0).data), to.dtype, to.step);
}

struct Inputs {
  const DeltaParams& p;
  const void *q, *k, *v, *g, *beta;
};

// Where a matrix has 2n rows, the first n belong to the keys and the others to the queries.
template <typename A>
class Chunk {
  const Inputs in_;
  const Buffer<A> stacked_, columns_, sums_, updates_;
  i64 batch_, token_;
  bool with_queries_;
  alignas(64) A gram_[2 * kChunk * kChunk], weights_[2 * kChunk * kChunk], decay_[kChunk * kChunk];

 public:
  i64 n;
  const Rows<A> stacked = stacked_.rows();     // [2n, K]: k and q, normalised
  const Rows<A> gram = {gram_, kChunk};        // [2n, n]: their products with each k
  const Rows<A> decay = {decay_, kChunk};      // [n, n]: D, and zeros above the diagonal
  const Rows<A> weights = {weights_, kChunk};  // [2n, n]: -D (k . k) and D (q . k)
  const Rows<A> sums = sums_.rows();           // [2n, V]: r and o
  const Rows<A> updates = updates_.rows();     // [n, V]
  alignas(64) A norms[2 * kChunk], since_start[kChunk], beta[kChunk];

  explicit Chunk(const Inputs& in)
      : in_(in),
        stacked_(2 * kChunk, in.p.key_size),
        columns_(in.p.key_size, kChunk),
        sums_(2 * kChunk, in.p.value_size),
        updates_(kChunk, in.p.value_size) {}

  const A* until_end() const { return decay[n - 1]; }
  A overall() const { return since_start[n - 1]; }

  // What the value heads of one key head share.
  void read_keys(const TokenRange& tokens, i64 token, i64 head, bool with_queries) {
    const DeltaParams& p = in_.p;
    n = min(kChunk, tokens.end - token);
    batch_ = tokens.batch;
    token_ = token;
    with_queries_ = with_queries;
    const i64 size = p.key_size, rows = with_queries ? 2 * n : n;
    read_block(tokens_of(in_.k, p.k, batch_, token, head), n, size, stacked[0], stacked.pitch);
    if (with_queries) read_block(tokens_of(in_.q, p.q, batch_, token, head), n, size, stacked[n], stacked.pitch);
    if (p.normalise) {
      for (i64 i = 0; i < rows; ++i) norms[i] = 1 / std::sqrt(dot(stacked[i], stacked[i], size) + value_of<A>(p.eps));
      for (i64 i = 0; i < rows; ++i) scale_row(stacked[i], norms[i], size, stacked[i]);
    }
    if (n == 1) {
      for (i64 i = 0; i < rows; ++i) store(gram[i], Vec<A>(dot(stacked[i], stacked[0], size)));
      return;
    }
    const Rows<A> columns = columns_.rows();
    read_block(stacked.block().transposed(), size, n, columns.data, columns.pitch);
    product(rows, n, size, stacked, columns, gram);
  }

  void read_gates(i64 value_head) {
    // Smaller decays become 0, because subnormals are slow to multiply.
    constexpr A kNegligible = std::is_same_v<A, float> ? A(1e-24) : A(1e-150);
    const auto read = [&](const void* data, const Operand& t, A* to) {
      const void* first = advance(data, t.dtype, offset(t, batch_, token_) + value_head * t.step);
      read_block(Block{first, t.dtype, 0, t.stride[1]}, 1, n, to, 0);
    };
    read(in_.g, in_.p.g, since_start);
    read(in_.beta, in_.p.beta, beta);
    for_vectors<A>(n, [&](i64 j) BT_INLINE { store(since_start + j, math::exp(load(since_start + j))); });
    for_vectors<A>(n, [&](i64 j) BT_INLINE {
      const Vec<A> columns = Vec<A>::arange(A(j), A(1));
      Vec<A> row(0);
      for (i64 i = 0; i < n; ++i) {
        row = row * Vec<A>(since_start[i]);
        row = math::select(columns == Vec<A>(A(i)), Vec<A>(1), math::select(row < Vec<A>(kNegligible), Vec<A>(0), row));
        store(decay[i] + j, row);
        store(weights[i] + j, Vec<A>(0) - row * load(gram[i] + j));
        if (with_queries_) store(weights[n + i] + j, row * load(gram[n + i] + j));
      }
    });
    A running = 1;
    for (i64 i = 0; i < n; ++i) {
      running *= since_start[i];
      since_start[i] = running = running < kNegligible ? 0 : running;
    }
  }

  // Fills `sums`, and takes `width` columns of the state, from `column` on, across the chunk. `after` may be `before`.
  void run(i64 value_head, i64 column, i64 width, Rows<A> before, Rows<A> after) {
    const DeltaParams& p = in_.p;
    const i64 size = p.key_size, kinds = with_queries_ ? 2 : 1;
    const A scale = value_of<A>(p.scale);
    read_block(tokens_of(in_.v, p.v, batch_, token_, value_head).at(0, column), n, width, updates.data, updates.pitch);
    product(kinds * n, width, size, stacked, before, sums);

    // Forward substitution. A token reads only earlier ones, so a NaN never travels back in time.
    for (i64 i = 0; i < n; ++i) {
      add_row(updates[i], -since_start[i], sums[i], width, sums[i]);
      if (with_queries_) scale_row(sums[n + i], since_start[i], width, sums[n + i]);
      if (i > 0) product<A>(kinds, width, i, {weights[i], n * kChunk}, updates, {sums[i], n * sums.pitch}, true);
      scale_row(sums[i], beta[i], width, updates[i]);
      if (with_queries_) {
        const Vec<A> own(weights[n + i][i]);
        for_vectors<A>(width, [=, o = sums[n + i], u = updates[i]](i64 j) BT_INLINE {
          store(o + j, math::fma(own, load(u + j), load(o + j)) * Vec<A>(scale));
        });
      }
    }

    const A kept = overall();
    if (n == 1) {
      for (i64 row = 0; row < size; ++row) {
        for_vectors<A>(width, [=, key = Vec<A>(stacked[0][row]), u = updates[0]](i64 j) BT_INLINE {
          store(after[row] + j, math::fma(key, load(u + j), load(before[row] + j) * Vec<A>(kept)));
        });
      }
      return;
    }
    for (i64 i = 0; i < n; ++i) scale_row(updates[i], until_end()[i], width, updates[i]);
    // A few rows at a time, so that they are still in L1 when they are added to.
    for (i64 top = 0; top < size; top += 2 * kTileRows) {
      const i64 rows = min<i64>(2 * kTileRows, size - top);
      for (i64 row = top; row < top + rows; ++row) scale_row(before[row], kept, width, after[row]);
      product(rows, width, n, columns_.rows().from(top), updates, after.from(top), true);
    }
  }
};

}  // namespace bt::cpu::BT_ISA::delta
