// The chunk equations of delta.h, differentiated. With w = beta du, which is also v's gradient, and dO scaled:
//
//   du[j] = D[last, j] dS1^T k[j] + sum over i >= j of D[i, j] ((q[i] . k[j]) dO[i] - [i > j] (k[i] . k[j]) w[i])
//   dS0   = a[last] dS1 + sum over i of a[i] (q[i] dO[i]^T - k[i] w[i]^T)
//
// The gradient of g[t] is the sum of the terms whose decay spans token t, so nothing in it cancels.
#include "ops/recurrent/delta_cpu.h"

namespace bt::cpu::BT_ISA {
namespace {

using namespace delta;

struct Gradients {
  const void *o, *state;
  void *q, *k, *v, *g, *beta, *initial;
};

// One sequence of one key head, with all the value heads that read it.
template <typename A>
class Backward {
 public:
  Backward(const DeltaBackwardParams& params, const Inputs& in, const Gradients& grads, TokenRange tokens, i64 head)
      : out(params), p(in.p), grads(grads), tokens(tokens), head(head), chunk(in) {}

  void run(const void* initial, i64 sequence) {
    for (i64 member = 0; member < group; ++member) {
      const auto read = [&](const void* data, const Operand& t, Rows<A> to) {
        read_state(data ? state_of(data, t, sequence, head * group + member) : Block{}, keys, values, to);
      };
      read(initial, p.initial, state(0, member));
      read(grads.state, p.state, grad_state(member));
    }
    for (i64 index = 0; index < chunks; ++index) sweep(index);
    for (i64 index = chunks - 1; index >= 0; --index) {
      const i64 token = tokens.begin + index * kChunk;
      chunk.read_keys(tokens, token, head, true);
      fill<A>(grad_stacked.data, 2 * chunk.n * grad_stacked.pitch, 0);
      fill<A>(grad_gram.data, 2 * chunk.n * grad_gram.pitch, 0);
      for (i64 member = 0; member < group; ++member) {
        chunk.read_gates(head * group + member);
        through_values(index, token, member);
        through_state(index, token, member);
      }
      through_keys(token);
    }
    for (i64 member = 0; grads.initial && member < group; ++member) {
      write_rows(grad_state(member), keys, values,
                 state_of(grads.initial, out.grad_initial, sequence, head * group + member));
    }
  }

 private:
  Rows<A> state(i64 index, i64 member) const { return states_.rows().from((index * group + member) * keys); }
  Rows<A> residuals(i64 index, i64 member) const { return residuals_.rows().from((index * group + member) * kChunk); }
  Rows<A> grad_state(i64 member) const { return grad_states_.rows().from(member * keys); }

  void sweep(i64 index) {
    chunk.read_keys(tokens, tokens.begin + index * kChunk, head, false);
    for (i64 member = 0; member < group; ++member) {
      chunk.read_gates(head * group + member);
      chunk.run(head * group + member, 0, values, state(index, member), state(index + 1, member));
      std::memcpy(residuals(index, member).data, chunk.sums.data, chunk.n * chunk.sums.pitch * sizeof(A));
    }
  }

  void write_gates(const A* from, void* data, const Operand& t, i64 token, i64 member) const {
    const i64 first = offset(t, tokens.batch, token) + (head * group + member) * t.step;
    write_row(from, chunk.n, advance(data, t.dtype, first), t.dtype, t.stride[1]);
  }

  // Leaves w and dO in chunk.sums, and u in chunk.updates. Writes the gradients of v and beta.
  void through_values(i64 index, i64 token, i64 member) {
    const i64 n = chunk.n, value_head = head * group + member;
    const Rows<A> w = chunk.sums, grad_o = w.from(n), r = residuals(index, member);
    read_block(tokens_of(grads.o, p.o, tokens.batch, token, value_head), n, values, grad_o.data, grad_o.pitch);
    product(n, values, keys, chunk.stacked, grad_state(member), w);
    for (i64 i = 0; i < n; ++i) {
      scale_row(grad_o[i], value_of<A>(p.scale), values, grad_o[i]);
      scale_row(w[i], chunk.until_end()[i], values, w[i]);
      scale_row(r[i], chunk.beta[i], values, chunk.updates[i]);
    }
    for (i64 top = 0; top < n; top += kTileRows) {
      add_transposed_product<A>(min<i64>(kTileRows, n - top), values, n - top, {chunk.weights[n + top] + top, kChunk},
                                grad_o.from(top), w.from(top));
    }
    alignas(64) A grad_beta[kChunk];
    for (i64 j = n - 1; j >= 0; --j) {
      if (j + 1 < n)
        add_transposed_product<A>(1, values, n - 1 - j, {chunk.weights[j + 1] + j, kChunk}, w.from(j + 1), w.from(j));
      grad_beta[j] = dot(w[j], r[j], values);
      scale_row(w[j], chunk.beta[j], values, w[j]);
    }
    write_rows(w, n, values, tokens_of(grads.v, out.grad_v, tokens.batch, token, value_head));
    write_gates(grad_beta, grads.beta, out.grad_beta, token, member);
  }

  // Adds to the gradients of the stacked rows and of their products, writes g's, and takes dS to the chunk's start.
  void through_state(i64 index, i64 token, i64 member) {
    const i64 n = chunk.n;
    const Rows<A> before = state(index, member), grad = grad_state(member), w_and_grad_o = chunk.sums;
    const Rows<A> transposed = transposed_.rows(), terms = terms_.rows(), pairs = pairs_.rows();
    alignas(64) A from_start[kChunk], spanning[kChunk] = {}, grad_g[kChunk];

    // From here on, w always comes with a minus sign.
    for (i64 i = 0; i < n; ++i) scale_row(w_and_grad_o[i], A(-1), values, w_and_grad_o[i]);
    read_block(before.block().transposed(), values, keys, transposed.data, transposed.pitch);
    product(2 * n, keys, values, w_and_grad_o, transposed, terms);
    for (i64 i = 0; i < n; ++i) {
      const A a = chunk.since_start[i];
      from_start[i] = a * (dot(chunk.stacked[i], terms[i], keys) + dot(chunk.stacked[n + i], terms[n + i], keys));
      for (i64 row = i; row < 2 * n; row += n) add_row(grad_stacked[row], a, terms[row], keys, grad_stacked[row]);
    }

    read_block(grad.block().transposed(), values, keys, transposed.data, transposed.pitch);
    product(n, keys, values, chunk.updates, transposed, terms);
    for (i64 j = 0; j < n; ++j) {
      spanning[j] = chunk.until_end()[j] * dot(chunk.stacked[j], terms[j], keys);
      add_row(grad_stacked[j], chunk.until_end()[j], terms[j], keys, grad_stacked[j]);
    }

    const Rows<A> columns = {transposed.data, kChunk};
    read_block(chunk.updates.block().transposed(), values, n, columns.data, columns.pitch);
    product(2 * n, n, values, w_and_grad_o, columns, pairs);
    A later = chunk.overall() * dot(before.data, grad.data, keys * grad.pitch);
    for (i64 t = n - 1; t >= 0; --t) {
      pairs[t][t] = 0;  // a key does not read its own update
      for_vectors<A>(t + 1, [&](i64 j) BT_INLINE {
        Vec<A> sum = load(spanning + j);
        for (i64 row = t; row < 2 * n; row += n) {
          const Vec<A> term = load(pairs[row] + j) * load(chunk.decay[t] + j);
          store(grad_gram[row] + j, load(grad_gram[row] + j) + term);
          sum = math::fma(term, load(chunk.gram[row] + j), sum);
        }
        store(spanning + j, sum);
      });
      later += from_start[t];
      grad_g[t] = later + reduce_row<Sum, A>(t, [&](i64 j, auto) BT_INLINE { return load(spanning + j); });
    }
    write_gates(grad_g, grads.g, out.grad_g, token, member);

    for (i64 row = 0; row < 2 * n; ++row)
      scale_row(w_and_grad_o[row], chunk.since_start[row % n], values, w_and_grad_o[row]);
    for (i64 row = 0; row < keys; ++row) scale_row(grad[row], chunk.overall(), values, grad[row]);
    add_transposed_product(keys, values, 2 * n, chunk.stacked, w_and_grad_o, grad);
  }

  void through_keys(i64 token) {
    const i64 n = chunk.n;
    product(2 * n, keys, n, grad_gram, chunk.stacked, grad_stacked, true);
    add_transposed_product(n, keys, 2 * n, grad_gram, chunk.stacked, grad_stacked);
    for (i64 row = 0; p.normalise && row < 2 * n; ++row) {
      A* const grad = grad_stacked[row];
      add_row(grad, -dot(grad, chunk.stacked[row], keys), chunk.stacked[row], keys, grad);
      scale_row(grad, chunk.norms[row], keys, grad);
    }
    write_rows(grad_stacked, n, keys, tokens_of(grads.k, out.grad_k, tokens.batch, token, head));
    write_rows(grad_stacked.from(n), n, keys, tokens_of(grads.q, out.grad_q, tokens.batch, token, head));
  }

  const DeltaBackwardParams& out;
  const DeltaParams& p;
  const Gradients& grads;
  const TokenRange tokens;
  const i64 head, keys = p.key_size, values = p.value_size, group = p.value_heads / p.heads;
  const i64 chunks = ceil_div(tokens.end - tokens.begin, kChunk);
  Chunk<A> chunk;
  const Buffer<A> states_{(chunks + 1) * group * keys, values}, residuals_{chunks * group * kChunk, values};
  const Buffer<A> grad_states_{group * keys, values}, grad_stacked_{2 * kChunk, keys}, grad_gram_{2 * kChunk, kChunk};
  const Buffer<A> transposed_{values, max(keys, kChunk)}, terms_{2 * kChunk, keys}, pairs_{2 * kChunk, kChunk};
  const Rows<A> grad_stacked = grad_stacked_.rows(), grad_gram = grad_gram_.rows();
};

}  // namespace

void delta_rule_backward(const DeltaBackwardParams& p, const void* q, const void* k, const void* v, const void* g,
                         const void* beta, const void* initial, const void* offsets, const void* grad,
                         const void* grad_state, void* grad_q, void* grad_k, void* grad_v, void* grad_g,
                         void* grad_beta, void* grad_initial) {
  const Inputs in = {p.in, q, k, v, g, beta};
  const Gradients grads = {grad, grad_state, grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial};
  with_arithmetic_type(p.in.q.dtype, [&]<typename A>(A) {
    parallel_tasks(p.in.sequences * p.in.heads, (p.in.length + 1) * p.in.key_size * p.in.value_size, [&](i64 task) {
      const i64 sequence = task / p.in.heads;
      Backward<A>(p, in, grads, tokens_of_sequence(p.in, offsets, sequence), task % p.in.heads).run(initial, sequence);
    });
  });
}

}  // namespace bt::cpu::BT_ISA
