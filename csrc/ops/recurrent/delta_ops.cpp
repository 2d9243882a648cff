#include <cmath>

#include "cpu/threads.h"
#include "host/library.h"
#include "ops/norm/rms_norm_ops.h"
#include "ops/recurrent/delta_chunked_backward_gpu.h"
#include "ops/recurrent/scan_launch.h"

namespace bt {
namespace {

constexpr double kNormEps = 1e-6;

// What the forward, the step and the backward have in common, checked.
struct Call {
  const Check check;
  const Tensor &q, &k, &v, &g, &beta;
  const OptionalTensor cu_seqlens;
  const std::optional<double> scale;
  const bool normalise;

  // Each row of the state then has its own decay, and the call is a scan.
  bool decays_by_key() const { return g.dim() == 4; }
  double query_scale() const { return scale.value_or(1 / std::sqrt(double(q.size(3)))); }

  void check_all() const {
    check.rank("q", q, 4, "[B, T, H, K]");
    check.that(holds(q.sym_size(2).sym_gt(0)) && holds(q.sym_size(3).sym_gt(0)), "q",
               "must have at least one head and one feature, got shape ", q.sym_sizes());
    if (check.target() == Target::gpu) {
      check.that(q.size(3) <= gpu::kDeltaMostKeys, "q", "must have heads of at most ", gpu::kDeltaMostKeys,
                 " features on a GPU, got ", q.size(3));
    }
    check.floating("k", k);
    check.shape("k", k, q.sym_sizes());
    check.floating("v", v);
    check.rank("v", v, 4, "[B, T, Hv, V]");
    check.shape("v", v, {q.sym_size(0), q.sym_size(1), v.sym_size(2), v.sym_size(3)});
    check.that((v.sym_size(2) % q.sym_size(2)).sym_eq(0), "v", "must have a multiple of q's ", q.sym_size(2),
               " heads, got ", v.sym_size(2));
    check.floating("g", g);
    check.shape("g", g, decays_by_key() ? with_last(v, q.sym_size(3)) : leading_shape(v));
    check.floating("beta", beta, leading_shape(v));
    if (scale) check.finite("scale", *scale);
    if (given(cu_seqlens)) check_offsets(*cu_seqlens);
  }

  void check_offsets(const Tensor& offsets) const {
    check.indices("cu_seqlens", offsets);
    check.that(offsets.dim() == 1 && holds(offsets.sym_size(0).sym_gt(0)), "cu_seqlens",
               "must be [sequences + 1], got shape ", offsets.sym_sizes());
    check.that(q.sym_size(0).sym_eq(1), "cu_seqlens", "needs a batch of 1, got ", q.sym_size(0));
    for (i64 i = 0; check.on_cpu() && i < offsets.size(0); ++i) {
      const bool rises = i == 0 ? offset_at(0) == 0 : offset_at(i - 1) <= offset_at(i) && offset_at(i) <= q.size(1);
      check.that(rises, "cu_seqlens", "must rise from 0 to at most the length ", q.size(1), ", got ", offset_at(i),
                 " at index ", i);
    }
  }

  i64 offset_at(i64 i) const {
    return read_index(cu_seqlens->const_data_ptr(), dtype_of(*cu_seqlens), i * cu_seqlens->stride(0));
  }

  Shape state_shape() const {
    return {given(cu_seqlens) ? cu_seqlens->sym_size(0) - 1 : q.sym_size(0), v.sym_size(2), q.sym_size(3),
            v.sym_size(3)};
  }

  // Tokens past the last offset belong to no sequence. Only a CPU knows where they start.
  void clear_padding(const Tensor& t) const {
    if (!given(cu_seqlens)) return;
    const i64 used = check.on_cpu() ? offset_at(cu_seqlens->size(0) - 1) : 0;
    if (used < t.size(1)) t.narrow(1, used, t.size(1) - used).zero_();
  }

  DeltaParams params(const OptionalTensor& initial, const Tensor& o, const OptionalTensor& state) const {
    return {.sequences = given(cu_seqlens) ? cu_seqlens->size(0) - 1 : q.size(0),
            .length = q.size(1),
            .heads = q.size(2),
            .value_heads = v.size(2),
            .key_size = q.size(3),
            .value_size = v.size(3),
            .q = describe(q),
            .k = describe(k),
            .v = describe(v),
            .g = describe(g),
            .beta = describe(beta),
            .initial = describe(initial),
            .offsets = describe(cu_seqlens),
            .o = describe(o),
            .state = describe(state),
            .scale = real(query_scale()),
            .eps = real(kNormEps),
            .normalise = normalise};
  }

  // Whether a GPU takes the tokens a chunk at a time, on tensor cores. A state has no bound that would fit float16, and
  // float32 would be rounded. The cards that have room for the kernels are those with products in bfloat16.
  bool is_chunked() const {
    const auto is_bf16 = [](const Tensor& t) { return t.scalar_type() == at::kBFloat16; };
    return is_bf16(q) && is_bf16(k) && is_bf16(v) && q.size(1) > gpu::kFragment && q.size(3) <= gpu::kChunkedKeys &&
           gpu::has_room_for<gpu::DeltaChunked>(q);
  }

  Tensor prepare_chunks(const DeltaParams& p) const {
    const i64 chunks = gpu::slot_count(p) * p.value_heads;
    const Tensor prepared = allocate(q, {chunks, i64(sizeof(gpu::PreparedChunk))}, at::kByte);
    gpu::launch<gpu::DeltaPrepare>(chunks, p, q, k, g, beta, cu_seqlens, prepared);
    return prepared;
  }

  void run(const OptionalTensor& initial, const Tensor& o, const Tensor& state) const;
};

// q or k as a scan takes it: in the arithmetic type, if it is normalised.
struct ScanVectors {
  ScanVectors(const Tensor& t, bool normalise) : values(t) {
    if (normalise) std::tie(values, inverse_lengths) = l2_norm_forward(raw = t.to(arithmetic_type(t)), kNormEps);
  }
  Tensor gradient(const Tensor& grad) const {
    return raw.defined() ? l2_norm_backward(grad, raw, inverse_lengths) : grad;
  }

  Tensor values, raw, inverse_lengths;
};

// A scan has the values' features before the keys'.
OptionalTensor values_first(const OptionalTensor& state) {
  return given(state) ? OptionalTensor(state->mT()) : std::nullopt;
}

ScanCall as_scan(const Call& c, const ScanVectors& q, const ScanVectors& k, const OptionalTensor& initial) {
  return {kDelta, c.v,          c.beta.unsqueeze(3), c.g, k.values, q.values, {}, values_first(initial),
          {},     c.cu_seqlens, c.query_scale()};
}

template <template <int> typename Kernel, typename... Arguments>
void launch_for(i64 key_size, const Arguments&... arguments) {
  if (key_size <= 64) return gpu::launch<Kernel<64>>(arguments...);
  if (key_size <= 128) {
    gpu::launch<Kernel<128>>(arguments...);
  } else {
    gpu::launch<Kernel<256>>(arguments...);
  }
}

void Call::run(const OptionalTensor& initial, const Tensor& o, const Tensor& state) const {
  clear_padding(o);
  if (state.numel() == 0) return;
  if (decays_by_key()) return run_scan(check, as_scan(*this, {q, normalise}, {k, normalise}, initial), o, state.mT());
  const DeltaParams p = params(initial, o, state);
  const cpu::FlushSubnormals flush;
  if (check.on_cpu()) return cpu::launch(cpu::delta_rule, p, q, k, v, g, beta, initial, cu_seqlens, o, state);
  if (is_chunked()) {
    return gpu::launch<gpu::DeltaChunked>(gpu::chunk_sweep_blocks(p), p, q, k, v, initial, cu_seqlens,
                                          prepare_chunks(p), o, state);
  }
  launch_for<gpu::DeltaRule>(p.key_size, gpu::sweep_blocks(p), p, q, k, v, g, beta, initial, cu_seqlens, o, state);
}

std::tuple<Tensor, Tensor> gated_delta_rule(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g,
                                            const Tensor& beta, const OptionalTensor& initial_state,
                                            const OptionalTensor& cu_seqlens, std::optional<double> scale,
                                            bool l2norm_qk) {
  const Call call = {{"gated_delta_rule", "q", q}, q, k, v, g, beta, cu_seqlens, scale, l2norm_qk};
  call.check_all();
  call.check.floating("initial_state", initial_state, call.state_shape());
  const Tensor o = allocate(q, v.sym_sizes()), state = allocate(q, call.state_shape(), arithmetic_type(q));
  if (!call.check.fake()) call.run(initial_state, o, state);
  return {o, state};
}

Tensor gated_delta_rule_step(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& g, const Tensor& beta,
                             const Tensor& state, std::optional<double> scale, bool l2norm_qk) {
  const Call call = {{"gated_delta_rule_step", "q", q}, q, k, v, g, beta, std::nullopt, scale, l2norm_qk};
  call.check_all();
  call.check.dtype("state", state, arithmetic_type(q));
  call.check.shape("state", state, call.state_shape());
  call.check.writable("state", state);
  for (const auto& [name, t] : {std::pair{"q", &q}, {"k", &k}, {"v", &v}, {"g", &g}, {"beta", &beta}}) {
    call.check.no_overlap("state", state, name, *t);
  }
  const Tensor o = allocate(q, v.sym_sizes());
  if (!call.check.fake()) call.run(state, o, state);
  return o;
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> gated_delta_rule_backward(
    const Tensor& grad, const OptionalTensor& grad_state, const Tensor& q, const Tensor& k, const Tensor& v,
    const Tensor& g, const Tensor& beta, const OptionalTensor& initial_state, const OptionalTensor& cu_seqlens,
    std::optional<double> scale, bool l2norm_qk) {
  const Call call = {{"_gated_delta_rule_backward", "q", q}, q, k, v, g, beta, cu_seqlens, scale, l2norm_qk};
  const Check& check = call.check;
  call.check_all();
  check.floating("initial_state", initial_state, call.state_shape());
  check.floating("grad", grad, v.sym_sizes());
  check.floating("grad_state", grad_state, call.state_shape());
  const Tensor grad_q = allocate(q), grad_k = allocate(k), grad_v = allocate(v), grad_g = allocate(g);
  const Tensor grad_beta = allocate(beta),
               grad_initial = given(initial_state) ? allocate(*initial_state) : empty_placeholder(q);
  const std::tuple grads = {grad_q, grad_k, grad_v, grad_g, grad_beta, grad_initial};
  if (check.fake()) return grads;
  if (call.decays_by_key()) {
    const ScanVectors queries(q, l2norm_qk), keys(k, l2norm_qk);
    const ScanCallGradients found =
        run_scan_backward(check, as_scan(call, queries, keys, initial_state), grad, values_first(grad_state));
    grad_q.copy_(queries.gradient(found.c));
    grad_k.copy_(keys.gradient(found.b));
    grad_v.copy_(found.x);
    grad_g.copy_(found.rates);
    grad_beta.copy_(found.dt.squeeze(3));
    if (given(initial_state)) grad_initial.copy_(found.initial.mT());
    return grads;
  }

  const DeltaBackwardParams p = {call.params(initial_state, grad, grad_state),
                                 describe(grad_q),
                                 describe(grad_k),
                                 describe(grad_v),
                                 describe(grad_g),
                                 describe(grad_beta),
                                 given(initial_state) ? describe(grad_initial) : Operand{}};
  const DeltaParams& in = p.in;
  const bool stateless = in.sequences * in.value_heads * in.value_size == 0;
  for (const Tensor& t : {grad_q, grad_k, grad_v, grad_g, grad_beta}) {
    if (stateless) {
      t.zero_();
    } else {
      call.clear_padding(t);
    }
  }
  if (stateless) return grads;
  if (check.on_cpu()) {
    const cpu::FlushSubnormals flush;
    cpu::launch(cpu::delta_rule_backward, p, q, k, v, g, beta, initial_state, cu_seqlens, grad, grad_state, grad_q,
                grad_k, grad_v, grad_g, grad_beta, grad_initial);
    return grads;
  }

  if (in.length == 0 && !given(initial_state)) return grads;
  const i64 slots = gpu::slot_count(in);
  const bool chunked = call.is_chunked() && grad.scalar_type() == at::kBFloat16;
  const i64 state_size =
      chunked ? round_up(in.value_size, gpu::kChunkedColumns) * gpu::kChunkedKeys : in.key_size * in.value_size;
  const Tensor residuals = allocate(v, v.sym_sizes(), at::kFloat), adjoints = allocate(residuals);
  const Tensor states = allocate(residuals, {slots, in.value_heads, state_size}), grad_states = allocate(states);
  const gpu::DeltaWorkParams work = {p, describe(residuals)};
  if (chunked) {
    const Tensor prepared = call.prepare_chunks(in);
    gpu::launch<gpu::DeltaChunkedSweeps>(2 * gpu::chunk_sweep_blocks(in), work, q, k, v, initial_state, cu_seqlens,
                                         prepared, grad, grad_state, residuals, adjoints, states, grad_states, grad_v,
                                         grad_initial);
    gpu::launch<gpu::DeltaChunkedGradients>(slots * in.heads, work, q, k, cu_seqlens, prepared, grad, residuals,
                                            adjoints, states, grad_states, grad_q, grad_k, grad_g, grad_beta);
    return grads;
  }
  launch_for<gpu::DeltaSweeps>(in.key_size, 2 * gpu::sweep_blocks(in), work, q, k, v, g, beta, initial_state,
                               cu_seqlens, grad, grad_state, residuals, adjoints, states, grad_states, grad_initial);
  launch_for<gpu::DeltaChunkGradients>(in.key_size, slots * in.heads, work, q, k, g, beta, cu_seqlens, grad, residuals,
                                       adjoints, states, grad_states, grad_q, grad_k, grad_v, grad_g, grad_beta);
  return grads;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state=None, "
         "Tensor? cu_seqlens=None, float? scale=None, bool l2norm_qk=False) -> (Tensor, Tensor)",
         gated_delta_rule);
  define(m,
         "gated_delta_rule_step(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) state, "
         "float? scale=None, bool l2norm_qk=False) -> Tensor",
         gated_delta_rule_step);
  define(m,
         "_gated_delta_rule_backward(Tensor grad, Tensor? grad_state, Tensor q, Tensor k, Tensor v, Tensor g, "
         "Tensor beta, Tensor? initial_state, Tensor? cu_seqlens, float? scale, bool l2norm_qk) "
         "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
         gated_delta_rule_backward);
}

}  // namespace bt
