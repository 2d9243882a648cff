#include "host/library.h"
#include "ops/attention/operands.h"

namespace bt {
namespace {

void check_broadcasts(const Check& check, const char* name, const Tensor& t, const Request& r) {
  const Shape full = {r.q.sym_size(0), r.q.sym_size(2), r.q.sym_size(1), r.k.sym_size(1)};
  bool fits = t.dim() <= 4;
  for (i64 d = -1; fits && d >= -t.dim(); --d)
    fits = holds(t.sym_size(d).sym_eq(1) | t.sym_size(d).sym_eq(full[4 + d]));
  check.that(fits, name, "must broadcast to [B, H, Lq, Lk], which is ", c10::SymIntArrayRef(full), ", got shape ",
             t.sym_sizes());
}

// Returns how many sequences there are.
SymInt check_packing(const Check& check, const Request& r) {
  const Tensor offsets = r.cu_seqlens_q.value_or(Tensor()), key_offsets = r.cu_seqlens_k.value_or(Tensor());
  const SymInt sequences = check_offsets(check, "cu_seqlens_q", offsets);
  check.indices("cu_seqlens_k", key_offsets);
  check.shape("cu_seqlens_k", key_offsets, offsets.sym_sizes());
  check.that(r.max_seqlen_q.sym_ge(0), "max_seqlen_q", "must not be negative, got ", r.max_seqlen_q);
  check.that(r.max_seqlen_k.sym_ge(0), "max_seqlen_k", "must not be negative, got ", r.max_seqlen_k);
  return sequences;
}

void check_grid(const Check& check, const Request& r) {
  for (const auto& [name, size] : {std::pair{"grid_h", r.grid_h}, std::pair{"grid_w", r.grid_w}})
    check.that(size >= 1 && size <= 1 << 29, name, "must be from 1 to 2^29, got ", size);
  for (const auto& [name, t] : {std::pair{"q", &r.q}, std::pair{"k", &r.k}}) {
    check.that(t->sym_size(1).sym_eq(r.grid_h * r.grid_w), name, "must have grid_h * grid_w tokens, which is ",
               r.grid_h, " * ", r.grid_w, ", got ", t->sym_size(1));
  }
  for (const auto& [name, table, size] :
       {std::tuple{"rel_pos_h", &r.rel_pos_h, r.grid_h}, std::tuple{"rel_pos_w", &r.rel_pos_w, r.grid_w}}) {
    check.floating(name, table->value_or(Tensor()));
    check.shape(name, **table, {2 * size - 1, r.q.sym_size(3)});
  }
}

void check_request(const Check& check, const Request& r) {
  const i64 rank = r.packed() ? 3 : 4;
  check.rank("q", r.q, rank, r.packed() ? "[total, H, D]" : "[B, Lq, H, D]");
  check.floating("k", r.k);
  check.rank("k", r.k, rank, r.packed() ? "[total, Hk, D]" : "[B, Lk, Hk, D]");
  Shape keys = with_last(r.k, r.q.sym_size(-1));
  if (!r.packed()) keys[0] = r.q.sym_size(0);
  check.shape("k", r.k, keys);
  check.dtype("v", r.v, r.k.scalar_type());
  check.rank("v", r.v, rank, r.packed() ? "[total, Hk, Dv]" : "[B, Lk, Hk, Dv]");
  check.shape("v", r.v, with_last(r.k, r.v.sym_size(-1)));
  check_heads(check, r, "k", "v");

  const bool added_to = given(r.mask) || given(r.bias);
  check.that(!r.packed() || !(added_to || r.on_grid()), "cu_seqlens_q", "must come without a mask, a bias or a grid");
  check.that(!r.on_grid() || !(added_to || given(r.alibi_slopes)), "rel_pos_h",
             "must come without a mask, a bias or slopes");
  if (r.on_grid()) check_grid(check, r);
  if (given(r.mask)) {
    check.dtype("mask", *r.mask, at::kBool);
    check_broadcasts(check, "mask", *r.mask, r);
  }
  if (given(r.bias)) {
    check.floating("bias", *r.bias);
    check_broadcasts(check, "bias", *r.bias, r);
  }
  check_window(check, "window_left", r.window_left);
  check_window(check, "window_right", r.window_right);
  check_scoring(check, r, r.packed() ? check_packing(check, r) : r.q.sym_size(0));
  check.probability("dropout_p", r.dropout_p);
  check.that(r.dropout_p == 0 || given(r.rng), "rng", "must be given for a dropout_p of ", r.dropout_p, ", got None");
  if (given(r.rng)) check.rng(*r.rng);
}

Results forward(const Request& r, bool with_lse = false, bool keep_statistics = false, bool keep_remainder = false) {
  const Check check(r.packed()    ? "flash_attention_varlen"
                    : r.on_grid() ? "rel_pos_attention"
                                  : "flash_attention",
                    "q", r.q);
  check_request(check, r);
  Results results = allocate_results(check, r, "v", with_lse);
  if (keep_statistics) results.statistics = allocate(r.q, with_last(r.q, 2), arithmetic_type(r.q));
  if (keep_remainder) results.remainder = allocate(results.out);
  if (!check.fake()) attend(check, r, results);
  return results;
}

template <bool kWithLse>
auto flash_attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                     const OptionalTensor& bias, bool causal, int64_t left, int64_t right, std::optional<double> scale,
                     double softcap, double dropout_p, const OptionalTensor& rng, const OptionalTensor& slopes,
                     bool deterministic, const OptionalTensor& sinks) {
  const Request r = {q,     k,       v,         mask, bias,   {}, {}, 0, 0, causal,        left, right,
                     scale, softcap, dropout_p, rng,  slopes, {}, {}, 0, 0, deterministic, sinks};
  return out_and_lse<kWithLse>(forward(r, kWithLse));
}

template <bool kWithLse>
auto flash_attention_varlen(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& cu_q, const Tensor& cu_k,
                            SymInt max_q, SymInt max_k, bool causal, int64_t left, int64_t right,
                            std::optional<double> scale, double softcap, double dropout_p, const OptionalTensor& rng,
                            const OptionalTensor& slopes, bool deterministic, const OptionalTensor& sinks) {
  Check("flash_attention_varlen", "q", q).indices("cu_seqlens_q", cu_q);
  const Request r = {q,     k,       v,         {},  {},     cu_q, cu_k, max_q, max_k, causal,        left, right,
                     scale, softcap, dropout_p, rng, slopes, {},   {},   0,     0,     deterministic, sinks};
  return out_and_lse<kWithLse>(forward(r, kWithLse));
}

Tensor rel_pos_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& rel_pos_h,
                         const Tensor& rel_pos_w, int64_t grid_h, int64_t grid_w, std::optional<double> scale) {
  Check("rel_pos_attention", "q", q).floating("rel_pos_h", rel_pos_h);
  const Request r = {.q = q,
                     .k = k,
                     .v = v,
                     .scale = scale,
                     .rel_pos_h = rel_pos_h,
                     .rel_pos_w = rel_pos_w,
                     .grid_h = grid_h,
                     .grid_w = grid_w};
  return forward(r).out;
}

std::tuple<Tensor, Tensor, Tensor, Tensor> attention_forward(
    bool keep_remainder, const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
    const OptionalTensor& bias, const OptionalTensor& cu_q, const OptionalTensor& cu_k, SymInt max_q, SymInt max_k,
    bool causal, int64_t left, int64_t right, std::optional<double> scale, double softcap, double dropout_p,
    const OptionalTensor& rng, const OptionalTensor& slopes, const OptionalTensor& rel_pos_h,
    const OptionalTensor& rel_pos_w, int64_t grid_h, int64_t grid_w, bool deterministic, const OptionalTensor& sinks,
    bool return_lse) {
  const Request r = {q,      k,         v,         mask,   bias,   cu_q,          cu_k,      max_q,
                     max_k,  causal,    left,      right,  scale,  softcap,       dropout_p, rng,
                     slopes, rel_pos_h, rel_pos_w, grid_h, grid_w, deterministic, sinks};
  const Results results = forward(r, return_lse, true, keep_remainder);
  return {results.out, return_lse ? results.lse : empty_placeholder(q), results.statistics,
          keep_remainder ? results.remainder : empty_placeholder(q)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> attention_backward(
    const Tensor& grad, const Tensor& out, const Tensor& statistics, const OptionalTensor& remainder, bool bias_grad,
    const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask, const OptionalTensor& bias,
    const OptionalTensor& cu_q, const OptionalTensor& cu_k, SymInt max_q, SymInt max_k, bool causal, int64_t left,
    int64_t right, std::optional<double> scale, double softcap, double dropout_p, const OptionalTensor& rng,
    const OptionalTensor& slopes, const OptionalTensor& rel_pos_h, const OptionalTensor& rel_pos_w, int64_t grid_h,
    int64_t grid_w, bool deterministic, const OptionalTensor& sinks, const OptionalTensor& grad_lse) {
  const Check check("_attention_backward", "q", q);
  const Request r = {q,      k,         v,         mask,   bias,   cu_q,          cu_k,      max_q,
                     max_k,  causal,    left,      right,  scale,  softcap,       dropout_p, rng,
                     slopes, rel_pos_h, rel_pos_w, grid_h, grid_w, deterministic, sinks};
  check_request(check, r);
  check.dtype("out", out, q.scalar_type());
  check.shape("out", out, with_last(q, v.sym_size(-1)));
  check.same_dtype_and_shape("grad", grad, out);
  if (given(remainder)) check.same_dtype_and_shape("remainder", *remainder, out);
  check.dtype("statistics", statistics, arithmetic_type(q));
  check.shape("statistics", statistics, with_last(q, 2));
  if (given(grad_lse)) {
    check.dtype("grad_lse", *grad_lse, arithmetic_type(q));
    check.shape("grad_lse", *grad_lse, lse_shape(q));
  }
  const auto wanted = [&](const OptionalTensor& t) { return bias_grad && given(t) ? allocate(*t) : Tensor(); };
  Gradients to = {allocate(q),
                  allocate(k),
                  allocate(v),
                  wanted(bias),
                  wanted(rel_pos_h),
                  wanted(rel_pos_w),
                  given(sinks) ? allocate(*sinks) : Tensor()};
  const Results saved = {.out = out, .statistics = statistics, .remainder = remainder.value_or(Tensor())};
  if (!check.fake()) attend_backward(check, r, {grad, grad_lse.value_or(Tensor())}, saved, to);
  const auto or_nothing = [&](const Tensor& t) { return t.defined() ? t : empty_placeholder(q); };
  return {
      to.q, to.k, to.v, or_nothing(to.bias), or_nothing(to.rel_pos_h), or_nothing(to.rel_pos_w), or_nothing(to.sinks)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  const std::string scoring =
      "bool causal=False, int window_left=-1, int window_right=-1, float? scale=None, float softcap=0., "
      "float dropout_p=0., Tensor? rng=None, Tensor? alibi_slopes=None";
  const std::string dense = "Tensor q, Tensor k, Tensor v, Tensor? mask=None, Tensor? bias=None, ";
  const std::string packed =
      "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt "
      "max_seqlen_k, ";
  const std::string last = ", bool deterministic=False, Tensor? sinks=None";
  define(m, ("flash_attention(" + dense + scoring + last + ") -> Tensor").c_str(), flash_attention<false>);
  define(m, ("flash_attention.lse(" + dense + scoring + last + ") -> (Tensor, Tensor)").c_str(), flash_attention<true>);
  define(m, ("flash_attention_varlen(" + packed + scoring + last + ") -> Tensor").c_str(),
         flash_attention_varlen<false>);
  define(m, ("flash_attention_varlen.lse(" + packed + scoring + last + ") -> (Tensor, Tensor)").c_str(),
         flash_attention_varlen<true>);
  define(m,
         "rel_pos_attention(Tensor q, Tensor k, Tensor v, Tensor rel_pos_h, Tensor rel_pos_w, int grid_h, int grid_w, "
         "float? scale=None) -> Tensor",
         rel_pos_attention);

  // These take the arguments of all three. `bias_grad` also stands for the tables' gradients.
  const std::string all =
      dense + "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, SymInt max_seqlen_q=0, SymInt max_seqlen_k=0, " +
      scoring + ", Tensor? rel_pos_h=None, Tensor? rel_pos_w=None, int grid_h=0, int grid_w=0" + last;
  define(m,
         ("_attention_forward(bool keep_remainder, " + all +
          ", bool return_lse=False) -> (Tensor, Tensor, Tensor, Tensor)")
             .c_str(),
         attention_forward);
  define(m,
         ("_attention_backward(Tensor grad, Tensor out, Tensor statistics, Tensor? remainder, bool bias_grad, " + all +
          ", Tensor? grad_lse=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
             .c_str(),
         attention_backward);
}

}  // namespace bt
