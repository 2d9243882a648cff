// Mamba 2's backward as matrix products. One decay serves all of a head's state, so within a chunk of tokens
//
//   y[t] = from_start[t] H c[t] + (the sum over s <= t of between[t, s] (c[t] . b[s]) u[s]),      u[s] = dt[s] x[s]
//   H'   = from_start[last] H + (the sum over s of to_end[s] u[s] b[s])
//
// where each factor is a product of the tokens' decays, and H is [channels, size]. Those products are taken as the
// recurrence takes them, so none overflows, and a decay of 0 starts a new sequence.
#include <cmath>

#include "cpu/gemm.h"
#include "cpu/lanes.h"
#include "ops/recurrent/scan.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr i64 kChunk = 32;

// Its rows are padded to whole vectors.
template <typename A>
struct Matrix {
  BT_FN Matrix(i64 rows, i64 columns) : pitch(round_up(columns, kLanes<A>)), values(rows * pitch) {}
  BT_FN A* operator[](i64 row) const { return values + row * pitch; }

  const i64 pitch;
  const Scratch<A> values;
};

template <typename A>
BT_FN void scale_row(const A* from, A factor, i64 n, A* to) {
  for (i64 i = 0; i < n; i += kLanes<A>) store(to + i, load(from + i) * Vec<A>(factor));
}

// Of rows that are padded with zeros.
template <typename A>
BT_FN A dot(const A* a, const A* b, i64 n) {
  Vec<A> sum(0);
  for (i64 i = 0; i < n; i += kLanes<A>) sum = math::fma(load(a + i), load(b + i), sum);
  return sum_lanes(sum);
}

// Some channels of one head, over one sequence.
template <typename A>
class HeadBackward {
 public:
  HeadBackward(const ScanBackwardParams& all, ScanInputs in, ScanStrip s)
      : all_(all),
        p_(all.in),
        in_(in),
        s_(s),
        count_(min(all.block, p_.channels - s.channel)),
        size_(p_.size),
        chunks_(ceil_div(s.end - s.begin, kChunk)),
        entering_((chunks_ + 1) * count_, size_),
        adjoint_(count_, size_),
        b_(kChunk, size_),
        c_(kChunk, size_),
        grad_b_(kChunk, size_),
        grad_c_(kChunk, size_),
        b_turned_(size_, kChunk),
        x_(kChunk, count_),
        grad_y_(kChunk, count_),
        scaled_(kChunk, count_),
        skip_(2, count_),
        turned_(count_, kChunk),
        scores_(kChunk, kChunk),
        grad_scores_(kChunk, kChunk),
        between_(kChunk, kChunk) {
    read_block<A>({advance(in.rates, p_.rates.dtype, offset(p_.rates, s.head)), p_.rates.dtype, 0, 1}, 1, 1, skip_[1],
                  0);
    rate_ = *skip_[1];
    if (in.skip) read_block<A>(matrix(in.skip, p_.skip).at(s.head, s.channel), 1, count_, skip_[0], 0);
  }

  void run(const void* grad, const void* grad_state, A* grad_x, A* grad_dt, A* grad_rates, A* grad_initial,
           A* partials) {
    read_state(in_.initial, p_.initial, entering_[0]);
    for (i64 chunk = 0; chunk + 1 < chunks_; ++chunk) {
      read_chunk(chunk);
      advance_state(entering_[chunk * count_], entering_[(chunk + 1) * count_]);
    }
    read_state(grad_state, p_.state, adjoint_[0]);
    double grad_rate = 0;
    for (i64 chunk = chunks_ - 1; chunk >= 0; --chunk) {
      read_chunk(chunk);
      read_block<A>(tokens_of(grad, p_.y, s_.head, s_.channel), n_, count_, grad_y_[0], grad_y_.pitch);
      read_block<A>(tokens_of(in_.c, p_.c, s_.group, 0), n_, size_, c_[0], c_.pitch);
      through_states(entering_[chunk * count_]);
      through_scores();
      grad_rate += write_gradients(grad_x, grad_dt, partials);
      step_adjoint_back();
    }
    const i64 first = (s_.sequence * p_.heads + s_.head) * p_.channels + s_.channel;
    for (i64 i = 0; i < count_; ++i) {
      grad_rates[first + i] = i == 0 ? A(grad_rate) : 0;
      if (grad_initial) write_row(adjoint_[i], size_, grad_initial + (first + i) * size_, DTypeOf<A>::value);
    }
  }

 private:
  // to[m, n] (+)= left[m, depth] right[depth, n], or with the transpose of `left`.
  static void product(i64 m, i64 n, i64 depth, const Matrix<A>& left, bool transposed, const A* right, i64 right_pitch,
                      A* to, i64 to_pitch, bool accumulate) {
    const i64 stride = transposed ? 1 : left.pitch, step = transposed ? left.pitch : 1;
    multiply<A>({m, n, depth, left[0], stride, step, right, right_pitch, to, to_pitch, accumulate});
  }

  Block tokens_of(const void* data, const Operand& t, i64 head, i64 first) const {
    return {advance(data, t.dtype, offset(t, s_.batch, token_, head) + first * t.step), t.dtype, t.stride[1], t.step};
  }

  void read_state(const void* data, const Operand& t, A* to) const {
    if (!data) return fill<A>(to, count_ * adjoint_.pitch, 0);
    read_block<A>({advance(data, t.dtype, offset(t, s_.sequence, s_.head, s_.channel)), t.dtype, t.stride[2], t.step},
                  count_, size_, to, adjoint_.pitch);
  }

  void read_chunk(i64 chunk) {
    token_ = s_.begin + chunk * kChunk;
    n_ = min(kChunk, s_.end - token_);
    read_block<A>(tokens_of(in_.x, p_.x, s_.head, s_.channel), n_, count_, x_[0], x_.pitch);
    read_block<A>(tokens_of(in_.b, p_.b, s_.group, 0), n_, size_, b_[0], b_.pitch);
    read_block<A>(tokens_of(in_.dt, p_.dt, s_.head, 0).transposed(), 1, n_, dt_, 0);
    for (i64 t = 0; t < n_; ++t) {
      decay_[t] = starts_anew(p_, in_, s_.batch, token_ + t) ? 0 : std::exp(dt_[t] * rate_);
      from_start_[t] = decay_[t] * (t > 0 ? from_start_[t - 1] : 1);
    }
    for (i64 t = n_ - 1; t >= 0; --t) to_end_[t] = t + 1 < n_ ? decay_[t + 1] * to_end_[t + 1] : 1;
  }

  void scale_x_to_end() const {
    for (i64 t = 0; t < n_; ++t) scale_row(x_[t], dt_[t] * to_end_[t], count_, scaled_[t]);
  }

  void advance_state(const A* from, A* to) const {
    scale_x_to_end();
    scale_row(from, from_start_[n_ - 1], count_ * adjoint_.pitch, to);
    product(count_, size_, n_, scaled_, true, b_[0], b_.pitch, to, adjoint_.pitch, true);
  }

  // What reaches b, c and the decays' logarithms through the states at the chunk's two ends. It leaves grad_y times
  // from_start in `scaled_`.
  void through_states(const A* entering) {
    scale_x_to_end();
    product(n_, size_, count_, scaled_, false, adjoint_[0], adjoint_.pitch, grad_b_[0], grad_b_.pitch, false);
    for (i64 t = 0; t < n_; ++t) scale_row(grad_y_[t], from_start_[t] * value_of<A>(p_.scale), count_, scaled_[t]);
    product(n_, size_, count_, scaled_, false, entering, adjoint_.pitch, grad_c_[0], grad_c_.pitch, false);

    double sum = from_start_[n_ - 1] * dot(adjoint_[0], entering, count_ * adjoint_.pitch);
    for (i64 t = 0; t < n_; ++t) {
      grad_exponent_[t] = sum;
      sum += dot(b_[t], grad_b_[t], size_);
    }
    sum = 0;
    for (i64 t = n_ - 1; t >= 0; --t) {
      sum += dot(c_[t], grad_c_[t], size_);
      grad_exponent_[t] += sum;
    }
  }

  // What reaches them from pairs of tokens in the chunk. It leaves the gradient of u, transposed, in `turned_`.
  void through_scores() {
    read_block<A>({b_[0], DTypeOf<A>::value, 1, b_.pitch}, size_, n_, b_turned_[0], kChunk);
    read_block<A>({x_[0], DTypeOf<A>::value, 1, x_.pitch}, count_, n_, turned_[0], kChunk);
    product(n_, n_, size_, c_, false, b_turned_[0], kChunk, scores_[0], kChunk, false);
    product(n_, n_, count_, grad_y_, false, turned_[0], kChunk, grad_scores_[0], kChunk, false);

    for (i64 t = 0; t < n_; ++t) {
      if (t == 0) fill<A>(between_[0], kChunk, 0);
      if (t > 0) scale_row(between_[t - 1], decay_[t], kChunk, between_[t]);
      between_[t][t] = value_of<A>(p_.scale);
    }
    // Token t's decay is a factor of each pair of a token before it and one from it on.
    alignas(64) A by_source[kChunk] = {};
    for (i64 t = n_ - 1; t >= 0; --t) {
      for (i64 s = 0; s < n_; s += kLanes<A>) {
        const Vec<A> factors = load(between_[t] + s), scores = load(scores_[t] + s);
        const Vec<A> grad_scores = load(grad_scores_[t] + s) * factors * load(dt_ + s);
        store(by_source + s, math::fma(grad_scores, scores, load(by_source + s)));
        store(grad_scores_[t] + s, grad_scores);
        store(scores_[t] + s, scores * factors);
      }
      for (i64 s = 0; s < t; ++s) grad_exponent_[t] += by_source[s];
    }
    product(n_, size_, n_, grad_scores_, false, b_[0], b_.pitch, grad_c_[0], grad_c_.pitch, true);
    product(n_, size_, n_, grad_scores_, true, c_[0], c_.pitch, grad_b_[0], grad_b_.pitch, true);

    product(count_, n_, size_, adjoint_, false, b_turned_[0], kChunk, turned_[0], kChunk, false);
    for (i64 i = 0; i < count_; ++i) {
      for (i64 s = 0; s < n_; s += kLanes<A>) store(turned_[i] + s, load(turned_[i] + s) * load(to_end_ + s));
    }
    product(count_, n_, n_, grad_y_, true, scores_[0], kChunk, turned_[0], kChunk, true);
  }

  // Returns the chunk's share of the rate's gradient.
  double write_gradients(A* grad_x, A* grad_dt, A* partials) const {
    const Matrix<A> grad_u(kChunk, count_);
    read_block<A>({turned_[0], DTypeOf<A>::value, 1, kChunk}, n_, count_, grad_u[0], grad_u.pitch);
    double grad_rate = 0;
    for (i64 t = 0; t < n_; ++t) {
      const i64 at = ((s_.batch * p_.length + token_ + t) * p_.heads + s_.head) * p_.channels + s_.channel;
      for_lanes<A>(count_, [&](i64 i, auto count) BT_INLINE {
        const Vec<A> skipped = in_.skip ? load(skip_[0] + i) * load(grad_y_[t] + i) : Vec<A>(0);
        store(grad_x + at + i, math::fma(load(grad_u[t] + i), Vec<A>(dt_[t]), skipped), count);
        store(grad_dt + at + i, Vec<A>(0), count);
      });
      grad_dt[at] = dot(grad_u[t], x_[t], count_) + rate_ * A(grad_exponent_[t]);
      grad_rate += dt_[t] * grad_exponent_[t];
      A* const own = partials + partials_at(all_, s_, token_ + t);
      write_row(grad_b_[t], size_, own, DTypeOf<A>::value);
      write_row(grad_c_[t], size_, own + size_, DTypeOf<A>::value);
    }
    return grad_rate;
  }

  void step_adjoint_back() const {
    scale_row(adjoint_[0], from_start_[n_ - 1], count_ * adjoint_.pitch, adjoint_[0]);
    product(count_, size_, n_, scaled_, true, c_[0], c_.pitch, adjoint_[0], adjoint_.pitch, true);
  }

  const ScanBackwardParams& all_;
  const ScanParams& p_;
  const ScanInputs in_;
  const ScanStrip s_;
  const i64 count_, size_, chunks_;
  const Matrix<A> entering_, adjoint_, b_, c_, grad_b_, grad_c_, b_turned_, x_, grad_y_, scaled_, skip_, turned_;
  const Matrix<A> scores_, grad_scores_, between_;
  A rate_ = 0;
  i64 token_ = 0, n_ = 0;  // the chunk's first token, and its length
  alignas(64) A dt_[kChunk] = {}, decay_[kChunk] = {}, from_start_[kChunk] = {}, to_end_[kChunk] = {};
  double grad_exponent_[kChunk] = {};  // whose terms largely cancel
};

}  // namespace

void ssd_backward(const ScanBackwardParams& all, BT_SCAN_INPUTS, const void* grad, const void* grad_state, void* grad_x,
                  void* grad_dt, void* grad_rates, void* grad_initial, void* partials) {
  const ScanParams& p = all.in;
  const ScanInputs in = BT_GATHER_SCAN_INPUTS;
  with_arithmetic_type(p.x.dtype, [&]<typename A>(A) {
    const auto typed = [](void* data) { return static_cast<A*>(data); };
    parallel_tasks(p.sequences * p.heads * all.blocks, (p.length + 2) * all.block * p.size / 4, [&](i64 task) {
      const i64 head = task / all.blocks;
      HeadBackward<A>(all, in, strip_of(p, in, head / p.heads, head % p.heads, task % all.blocks * all.block))
          .run(grad, grad_state, typed(grad_x), typed(grad_dt), typed(grad_rates), typed(grad_initial),
               typed(partials));
    });
  });
}

}  // namespace bt::cpu::BT_ISA
