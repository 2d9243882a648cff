// Lanes are channels. A strip of two vectors has its state in the L1 cache, and goes through a sequence token by token.
#include "ops/recurrent/scan.h"

#include "common/vec_math.h"
#include "cpu/block.h"
#include "cpu/lanes.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr i64 kChunk = 16;

// One value for each channel of a strip.
template <typename A>
struct Wide {
  Vec<A> low, high;

  BT_FN Wide(Vec<A> low, Vec<A> high) : low(low), high(high) {}
  BT_FN explicit Wide(A value = 0) : low(value), high(low) {}
  static BT_FN Wide at(const A* from) { return {load(from), load(from + kLanes<A>)}; }

  BT_FN void put(A* to) const {
    store(to, low);
    store(to + kLanes<A>, high);
  }
  BT_FN Wide operator+(Wide b) const { return {low + b.low, high + b.high}; }
  BT_FN Wide operator-(Wide b) const { return {low - b.low, high - b.high}; }
  BT_FN Wide operator*(Wide b) const { return {low * b.low, high * b.high}; }
  BT_FN Wide plus(Wide a, Wide b) const { return {math::fma(a.low, b.low, low), math::fma(a.high, b.high, high)}; }
  BT_FN Wide exp() const { return {math::exp(low), math::exp(high)}; }
  BT_FN Vec<A> dot(Wide b) const { return math::fma(low, b.low, high * b.high); }
};

template <typename A, ScanKind kKind>
class Strip {
 public:
  using W = Wide<A>;
  static constexpr i64 kWidth = 2 * kLanes<A>;

  // A state is [rows, kWidth]. Rows past its size, and channels past a head's, stay zero.
  const i64 rows, state_size;

  Strip(const ScanParams& p, ScanInputs in)
      : rows(round_up(p.size, 4)),
        state_size(rows * kWidth),
        p_(p),
        in_(in),
        pitch_(round_up(rows, kLanes<A>)),
        tokens_((3 * kChunk + 1) * kWidth),
        vectors_(3 * kChunk * pitch_),
        constants_(2 * state_size + kWidth),
        turned_(kWidth * pitch_) {
    fill<A>(vectors_, 3 * kChunk * pitch_, 0);
  }

  void start(const ScanStrip& s) {
    s_ = s;
    count_ = min(kWidth, p_.channels - s.channel);
    fill<A>(tokens_, 3 * kChunk * kWidth, 0);
    fill<A>(constants_, 2 * state_size + kWidth, 0);
    if (in_.skip) read_block<A>(matrix(in_.skip, p_.skip).at(s.head, s.channel), 1, count_, skip(), 0);
    if (kKind == kDelta || !in_.rates) return;
    const Operand& t = p_.rates;
    const Block from = {advance(in_.rates, t.dtype, offset(t, s.head, s.channel)), t.dtype, t.step, t.stride[1]};
    read_block<A>(from, kKind == kPerState ? p_.size : 1, kKind == kPerState ? count_ : 1, rates(), kWidth);
  }

  void read_state(const void* data, const Operand& t, A* to) const {
    fill<A>(to, state_size, 0);
    if (data)
      read_block<A>({advance(data, t.dtype, offset(t, s_.sequence, s_.head, s_.channel)), t.dtype, t.step, t.stride[2]},
                    p_.size, count_, to, kWidth);
  }

  void write_state(const A* from, void* data, const Operand& t) const {
    if (!data) return;
    data = advance(data, t.dtype, offset(t, s_.sequence, s_.head, s_.channel));
    if (t.stride[2] == 1) {
      for (i64 n = 0; n < p_.size; ++n)
        write_row(from + n * kWidth, count_, advance(data, t.dtype, n * t.step), t.dtype);
      return;
    }
    read_block<A>({from, DTypeOf<A>::value, 1, kWidth}, count_, p_.size, turned_, pitch_);
    for (i64 i = 0; i < count_; ++i)
      write_row(turned_ + i * pitch_, p_.size, advance(data, t.dtype, i * t.stride[2]), t.dtype, t.step);
  }

  // Reads the chunk that starts at this token, and returns its length.
  i64 read_chunk(i64 token) {
    token_ = token;
    const i64 n = min(kChunk, s_.end - token);
    read_block<A>(of_channels(in_.x, p_.x), n, count_, x(0), kWidth);
    read_block<A>(of_channels(in_.dt, p_.dt), n, kKind == kPerState ? count_ : 1, dt(0), kWidth);
    prefetch(of_channels(in_.x, p_.x));
    if (kKind == kPerState) prefetch(of_channels(in_.dt, p_.dt));
    read_vectors(in_.b, p_.b, s_.group, n, b(0));
    read_vectors(in_.c, p_.c, s_.group, n, c(0));
    if (kKind == kDelta) {
      read_vectors(in_.rates, p_.rates, s_.head, n, decays(0));
      for (A* at = decays(0); at < decays(n); at += kLanes<A>) store(at, math::exp(load(at)));
    }
    return n;
  }

  // Advances a state over token t of the chunk. `from` may be `to`.
  template <bool kWithOutput>
  BT_FN void step(i64 t, const A* from, A* to) const {
    const Token token = token_at(t);
    from = entering(t, from);
    const W u = token.dt * (kKind == kDelta ? residual(token, from) : token.x);
    W sums[2];
    for (i64 first = 0; first < rows; first += 2) {
      BT_UNROLLED
      for (int i = 0; i < 2; ++i) {
        const i64 n = first + i;
        const W h = (W(token.b[n]) * u).plus(decay(token, n), W::at(from + n * kWidth));
        h.put(to + n * kWidth);
        if (kWithOutput) sums[i] = sums[i].plus(W(token.c[n]), h);
      }
    }
    if (kWithOutput) ((sums[0] + sums[1]) * W(value_of<A>(p_.scale)) + skipped(token.x)).put(y(t));
  }

  void write_outputs(i64 n, void* data) const {
    const Block to = of_channels(data, p_.y);
    for (i64 t = 0; t < n; ++t) write_row(y(t), count_, const_cast<void*>(to.at(t, 0).data), to.dtype);
  }

  void read_output_gradients(i64 n, const void* grad) const {
    read_block<A>(of_channels(grad, p_.y), n, count_, y(0), kWidth);
  }

  // Takes `adjoint` from after token t to before it, given the states before and after. It writes that token's
  // gradients of x and dt, and adds to `grad_rates` and to the token's `partials`.
  BT_FN void step_back(i64 t, const A* before, const A* after, A* adjoint, A* grad_rates, A* partials, A* grad_x,
                       A* grad_dt) const {
    const Token token = token_at(t);
    const bool is_first = entering(t, before) != before;
    before = entering(t, before);
    const W grad_y = W::at(y(t)), grad_sum = grad_y * W(value_of<A>(p_.scale));
    const W r = kKind == kDelta ? residual(token, before) : token.x, u = token.dt * r;

    W grad_u[2];
    for (i64 first = 0; first < rows; first += 4) {
      Vec<A> of_c[4];
      BT_UNROLLED
      for (int i = 0; i < 4; ++i) {
        const i64 n = first + i;
        const W g = W::at(adjoint + n * kWidth).plus(grad_sum, W(token.c[n]));
        g.put(adjoint + n * kWidth);
        grad_u[i % 2] = grad_u[i % 2].plus(g, W(token.b[n]));
        of_c[i] = grad_sum.dot(W::at(after + n * kWidth));
      }
      add_sums(of_c, partials + p_.size, first);
    }

    const W grad_r = (grad_u[0] + grad_u[1]) * token.dt;
    W of_exponent[2];
    for (i64 first = 0; first < rows; first += 4) {
      Vec<A> of_b[4], of_rates[4];
      BT_UNROLLED
      for (int i = 0; i < 4; ++i) {
        const i64 n = first + i;
        const W a = decay(token, n), h = W::at(before + n * kWidth);
        W g = W::at(adjoint + n * kWidth);
        of_b[i] = g.dot(u);
        if (kKind == kDelta) {
          of_b[i] = of_b[i] - grad_r.dot(a * h);
          g = g - grad_r * W(token.b[n]);
        }
        g = g * a;
        g.put(adjoint + n * kWidth);
        if (kKind == kDelta) of_rates[i] = g.dot(h);
        if (kKind == kPerState) {
          of_exponent[i % 2] = of_exponent[i % 2].plus(g * h, W::at(rates() + n * kWidth));
          W::at(grad_rates + n * kWidth).plus(g * h, token.dt).put(grad_rates + n * kWidth);
        }
      }
      add_sums(of_b, partials, first);
      if (kKind == kDelta) add_sums(of_rates, partials + 2 * p_.size, first);
    }
    if (is_first) fill<A>(adjoint, state_size, 0);

    const W through_decay = of_exponent[0] + of_exponent[1];
    const auto write = [&](W value, A* to) BT_INLINE {
      value.put(spare());
      write_row(spare(), count_, to, DTypeOf<A>::value);
    };
    write(grad_r + skipped(grad_y), grad_x);
    write(through_decay.plus(grad_u[0] + grad_u[1], r), grad_dt);
  }

 private:
  struct Token {
    W x, dt, head_decay;
    const A *b, *c, *decays;
  };

  BT_FN A* x(i64 t) const { return tokens_ + t * kWidth; }
  BT_FN A* dt(i64 t) const { return x(kChunk + t); }
  BT_FN A* y(i64 t) const { return x(2 * kChunk + t); }  // or its gradient
  BT_FN A* spare() const { return x(3 * kChunk); }
  BT_FN A* b(i64 t) const { return vectors_ + t * pitch_; }
  BT_FN A* c(i64 t) const { return b(kChunk + t); }
  BT_FN A* decays(i64 t) const { return b(2 * kChunk + t); }
  BT_FN A* rates() const { return constants_; }
  BT_FN A* skip() const { return constants_ + 2 * state_size; }

  BT_FN W skipped(W value) const { return in_.skip ? W::at(skip()) * value : W(); }

  BT_FN const A* entering(i64 t, const A* state) const {
    return starts_anew(p_, in_, s_.batch, token_ + t) ? constants_ + state_size : state;  // zeros
  }

  BT_FN Token token_at(i64 t) const {
    const Vec<A> head_decay = kKind == kPerHead ? math::exp(Vec<A>(*dt(t) * *rates())) : Vec<A>(0);
    return {W::at(x(t)), kKind == kPerState ? W::at(dt(t)) : W(*dt(t)), {head_decay, head_decay}, b(t), c(t),
            decays(t)};
  }

  BT_FN W decay(const Token& token, i64 n) const {
    if (kKind == kPerState) return (token.dt * W::at(rates() + n * kWidth)).exp();
    return kKind == kPerHead ? token.head_decay : W(token.decays[n]);
  }

  BT_FN W residual(const Token& token, const A* state) const {
    W sums[4];
    for (i64 first = 0; first < rows; first += 4) {
      BT_UNROLLED
      for (int i = 0; i < 4; ++i)
        sums[i] = sums[i].plus(W(token.b[first + i] * token.decays[first + i]), W::at(state + (first + i) * kWidth));
    }
    return token.x - ((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  BT_FN void add_sums(const Vec<A>* four, A* to, i64 first) const {
    A sums[4];
    sum_lanes4(four, sums);
    if (first + 4 <= p_.size) {
      for (int i = 0; i < 4; ++i) to[first + i] += sums[i];
    } else {
      for (i64 n = first; n < p_.size; ++n) to[n] += sums[n - first];
    }
  }

  BT_FN Block of_channels(const void* data, const Operand& t) const {
    return {advance(data, t.dtype, offset(t, s_.batch, token_, s_.head) + s_.channel * t.step), t.dtype, t.stride[1],
            t.step};
  }

  // A token's channels are a short run, which the hardware prefetcher misses.
  BT_FN void prefetch(const Block& chunk) const {
    if (chunk.step == 1 && token_ + kChunk < s_.end) prefetch_rows(chunk.at(kChunk, 0), kChunk, count_);
  }

  void read_vectors(const void* data, const Operand& t, i64 head, i64 n, A* to) const {
    if (data)
      read_block<A>({advance(data, t.dtype, offset(t, s_.batch, token_, head)), t.dtype, t.stride[1], t.step}, n,
                    p_.size, to, pitch_);
  }

  const ScanParams& p_;
  const ScanInputs in_;
  const i64 pitch_;
  const Scratch<A> tokens_, vectors_, constants_, turned_;
  ScanStrip s_ = {};
  i64 count_ = 0, token_ = 0;
};

// Calls body(A{}, kind).
template <typename Body>
void with_type_and_kind(const ScanParams& p, Body&& body) {
  with_arithmetic_type(p.x.dtype, [&](auto type) {
    if (p.kind == kPerHead) body(type, std::integral_constant<ScanKind, kPerHead>{});
    if (p.kind == kPerState) body(type, std::integral_constant<ScanKind, kPerState>{});
    if (p.kind == kDelta) body(type, std::integral_constant<ScanKind, kDelta>{});
  });
}

template <typename A, ScanKind kKind>
void forward(const ScanParams& p, ScanInputs in, void* y, void* final_state) {
  constexpr i64 kWidth = Strip<A, kKind>::kWidth;
  const i64 strips = ceil_div(p.channels, kWidth);
  const auto run = [&](i64 begin, i64 end) {
    Strip<A, kKind> strip(p, in);
    const Scratch<A> state(strip.state_size);
    for (i64 task = begin; task < end; ++task) {
      const ScanStrip s = strip_of(p, in, task / strips / p.heads, task / strips % p.heads, task % strips * kWidth);
      strip.start(s);
      strip.read_state(in.initial, p.initial, state);
      for (i64 token = s.begin; token < s.end; token += kChunk) {
        const i64 n = strip.read_chunk(token);
        for (i64 t = 0; t < n; ++t) strip.template step<true>(t, state, state);
        strip.write_outputs(n, y);
      }
      strip.write_state(state, final_state, p.state);
    }
  };
  const i64 tasks = p.sequences * p.heads * strips, cost = (p.length + 2) * kWidth * p.size / 4;
  if (p.offsets.dtype == kAbsent) return parallel_for(tasks, cost, run);
  parallel_tasks(tasks, cost, [&](i64 task) { run(task, task + 1); });
}

template <typename A>
struct ScanGradients {
  A *x, *dt, *rates, *initial, *partials;
};

template <typename A, ScanKind kKind>
void backward(const ScanBackwardParams& all, ScanInputs in, const void* grad, const void* grad_state,
              ScanGradients<A> to) {
  constexpr i64 kWidth = Strip<A, kKind>::kWidth;
  const ScanParams& p = all.in;
  const Operand dense_state = {{p.heads * p.channels * p.size, p.channels * p.size, p.size}, 1, DTypeOf<A>::value, 0};
  parallel_tasks(p.sequences * p.heads * all.blocks, (p.length + 2) * all.block * p.size, [&](i64 task) {
    const i64 first = task % all.blocks * all.block;
    ScanStrip s = strip_of(p, in, task / all.blocks / p.heads, task / all.blocks % p.heads, first);
    Strip<A, kKind> strip(p, in);
    const i64 size = strip.state_size, chunks = ceil_div(s.end - s.begin, kChunk);
    const Scratch<A> entering((chunks + 1) * size), within(kChunk * size), adjoint(size), grad_rates(size);

    for (; s.channel < min(first + all.block, p.channels); s.channel += kWidth) {
      strip.start(s);
      strip.read_state(in.initial, p.initial, entering);
      for (i64 chunk = 0; chunk + 1 < chunks; ++chunk) {
        strip.read_chunk(s.begin + chunk * kChunk);
        A* next = entering + (chunk + 1) * size;
        for (i64 t = 0; t < kChunk; ++t) strip.template step<false>(t, t == 0 ? next - size : next, next);
      }

      strip.read_state(grad_state, p.state, adjoint);
      fill<A>(grad_rates, size, 0);
      for (i64 chunk = chunks - 1; chunk >= 0; --chunk) {
        const i64 token = s.begin + chunk * kChunk, n = strip.read_chunk(token);
        const auto before = [&](i64 t) -> A* { return t == 0 ? entering + chunk * size : within + (t - 1) * size; };
        for (i64 t = 0; t < n; ++t) strip.template step<false>(t, before(t), before(t + 1));
        strip.read_output_gradients(n, grad);
        for (i64 t = n - 1; t >= 0; --t) {
          const i64 at = ((s.batch * p.length + token + t) * p.heads + s.head) * p.channels + s.channel;
          strip.step_back(t, before(t), before(t + 1), adjoint, grad_rates,
                          to.partials + partials_at(all, s, token + t), to.x + at, to.dt + at);
        }
      }

      strip.write_state(adjoint, to.initial, dense_state);
      if (kKind == kPerState) strip.write_state(grad_rates, to.rates, dense_state);
    }
  });
}

}  // namespace

void scan(const ScanParams& p, BT_SCAN_INPUTS, void* y, void* state) {
  with_type_and_kind(p, [&]<typename A>(A, auto kind) { forward<A, kind.value>(p, BT_GATHER_SCAN_INPUTS, y, state); });
}

void scan_backward(const ScanBackwardParams& p, BT_SCAN_INPUTS, const void* grad, const void* grad_state, void* grad_x,
                   void* grad_dt, void* grad_rates, void* grad_initial, void* partials) {
  with_type_and_kind(p.in, [&]<typename A>(A, auto kind) {
    const auto typed = [](void* data) { return static_cast<A*>(data); };
    if constexpr (kind.value != kPerHead) {
      backward<A, kind.value>(p, BT_GATHER_SCAN_INPUTS, grad, grad_state,
                              {typed(grad_x), typed(grad_dt), typed(grad_rates), typed(grad_initial), typed(partials)});
    }
  });
}

}  // namespace bt::cpu::BT_ISA
