#include "host/library.h"
#include "ops/attention/flash_request.h"
#include "ops/attention/kv_cache_gpu.h"

namespace bt {
namespace {

// Both are [B, Lmax, Hk, size] in one dtype. The sizes may differ.
void check_caches(const Check& check, const Tensor& k_cache, const Tensor& v_cache, const SymInt& batch,
                  const SymInt& head_size) {
  check.floating("k_cache", k_cache);
  check.rank("k_cache", k_cache, 4, "[B, Lmax, Hk, D]");
  check.shape("k_cache", k_cache, {batch, k_cache.sym_size(1), k_cache.sym_size(2), head_size});
  check.dtype("v_cache", v_cache, k_cache.scalar_type());
  check.rank("v_cache", v_cache, 4, "[B, Lmax, Hk, Dv]");
  check.shape("v_cache", v_cache, with_last(k_cache, v_cache.sym_size(3)));
}

void kv_cache_append(const Tensor& k, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
                     const Tensor& start) {
  const Check check("kv_cache_append", "k", k);
  check.rank("k", k, 4, "[B, L, Hk, D]");
  check_caches(check, k_cache, v_cache, k.sym_size(0), k.sym_size(3));
  check.shape("k", k, {k.sym_size(0), k.sym_size(1), k_cache.sym_size(2), k.sym_size(3)});
  check.floating("v", v);
  check.shape("v", v, with_last(k, v_cache.sym_size(3)));
  check.per_sequence("start", start, k.sym_size(0));
  if (check.fake()) return;

  for (const auto& [name, cache] : {std::pair{"k_cache", &k_cache}, std::pair{"v_cache", &v_cache}}) {
    check.writable(name, *cache);
    check.no_overlap(name, *cache, "k", k);
    check.no_overlap(name, *cache, "v", v);
    check.no_overlap(name, *cache, "start", start);
  }
  check.no_overlap("k_cache", k_cache, "v_cache", v_cache);
  const i64 length = k.size(1), capacity = k_cache.size(1);
  if (const auto bad = check.first_out_of_range(start, 0, capacity - length)) {
    check.fail("start", "must leave room in the cache, got ", *bad, " with ", length, " new rows and a capacity of ",
               capacity);
  }

  const PerSequenceTensor starts(start);
  const AppendParams p = {k.size(0),
                          length,
                          k.size(2),
                          capacity,
                          {k.size(3), describe(k), describe(k_cache)},
                          {v.size(3), describe(v), describe(v_cache)},
                          starts.counts};
  if (check.on_cpu()) return cpu::launch(cpu::append, p, k, v, starts, k_cache, v_cache);
  gpu::launch<gpu::Append>(gpu::flat_blocks(row_count(k), max(p.k.width, p.v.width)), p, k, v, starts, k_cache,
                           v_cache);
}

void check_heads(const Check& check, const Request& r, const char* k_name, const char* v_name) {
  const SymInt heads = r.q.sym_size(-2), kv_heads = r.k.sym_size(-2), size = r.q.sym_size(-1);
  check.that(holds(kv_heads.sym_gt(0)) && holds((heads % kv_heads).sym_eq(0)), k_name,
             "must have a number of heads that divides q's ", heads, ", got ", kv_heads);
  check.that(size.sym_ge(1) & size.sym_le(i64(kMaxHead)), "q", "must have a head size from 1 to 256, got ", size);
  check.that(r.v.sym_size(-1).sym_le(i64(kMaxHead)), v_name, "must have a head size of at most 256, got ",
             r.v.sym_size(-1));
}

void check_window(const Check& check, const char* name, i64 window) {
  check.that(window >= -1, name, "must be -1 or more, got ", window);
}

void check_scoring(const Check& check, const Request& r, const SymInt& batch) {
  if (r.scale) check.finite("scale", *r.scale);
  check.at_least("softcap", r.softcap, 0);
  if (!given(r.alibi_slopes)) return;
  check.dtype("alibi_slopes", *r.alibi_slopes, at::kFloat);
  const SymInt heads = r.q.sym_size(-2);
  check.shape("alibi_slopes", *r.alibi_slopes, r.alibi_slopes->dim() == 2 ? Shape{batch, heads} : Shape{heads});
}

Tensor flash_attention_decode(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const Tensor& lengths,
                              const OptionalTensor& key_mask, int64_t window, std::optional<double> scale,
                              double softcap, int64_t lookahead, const OptionalTensor& alibi_slopes) {
  const Check check("flash_attention_decode", "q", q);
  check.rank("q", q, 4, "[B, Lq, H, D]");
  check_caches(check, k_cache, v_cache, q.sym_size(0), q.sym_size(3));
  check.that(window >= 0, "window", "must not be negative, got ", window);
  check_window(check, "lookahead", lookahead);
  const Request r = {.q = q,
                     .k = k_cache,
                     .v = v_cache,
                     .mask = key_mask,
                     .window_left = window - 1,
                     .window_right = lookahead,
                     .scale = scale,
                     .softcap = softcap,
                     .alibi_slopes = alibi_slopes,
                     .lengths = lengths};
  check_heads(check, r, "k_cache", "v_cache");
  check.per_sequence("lengths", lengths, q.sym_size(0));
  if (given(key_mask)) {
    check.dtype("key_mask", *key_mask, at::kBool);
    check.shape("key_mask", *key_mask, {q.sym_size(0), k_cache.sym_size(1)});
  }
  check_scoring(check, r, q.sym_size(0));
  Results results = {allocate(q, with_last(q, v_cache.sym_size(3)))};
  if (!check.fake()) attend(check, r, results);
  return results.out;
}

void check_broadcasts(const Check& check, const char* name, const Tensor& t, const Request& r) {
  const Shape full = {r.q.sym_size(0), r.q.sym_size(2), r.q.sym_size(1), r.k.sym_size(1)};
  bool fits = t.dim() <= 4;
  for (i64 d = -1; fits && d >= -t.dim(); --d)
    fits = holds(t.sym_size(d).sym_eq(1) | t.sym_size(d).sym_eq(full[4 + d]));
  check.that(fits, name, "must broadcast to [B, H, Lq, Lk], which is ", c10::SymIntArrayRef(full), ", got shape ",
             t.sym_sizes());
}

// Returns how many sequences there are.
SymInt check_offsets(const Check& check, const Request& r) {
  const Tensor offsets = r.cu_seqlens_q.value_or(Tensor()), key_offsets = r.cu_seqlens_k.value_or(Tensor());
  check.indices("cu_seqlens_q", offsets);
  check.that(offsets.dim() == 1 && holds(offsets.sym_size(0).sym_ge(1)), "cu_seqlens_q",
             "must be [sequences + 1], got shape ", offsets.sym_sizes());
  check.indices("cu_seqlens_k", key_offsets);
  check.shape("cu_seqlens_k", key_offsets, offsets.sym_sizes());
  check.that(r.max_seqlen_q.sym_ge(0), "max_seqlen_q", "must not be negative, got ", r.max_seqlen_q);
  check.that(r.max_seqlen_k.sym_ge(0), "max_seqlen_k", "must not be negative, got ", r.max_seqlen_k);
  return offsets.sym_size(0) - 1;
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
  check_scoring(check, r, r.packed() ? check_offsets(check, r) : r.q.sym_size(0));
  check.probability("dropout_p", r.dropout_p);
  check.that(r.dropout_p == 0 || given(r.rng), "rng", "must be given for a dropout_p of ", r.dropout_p, ", got None");
  if (given(r.rng)) check.rng(*r.rng);
}

Results forward(const Request& r, bool keep_statistics = false, bool keep_remainder = false) {
  const Check check(r.packed()    ? "flash_attention_varlen"
                    : r.on_grid() ? "rel_pos_attention"
                                  : "flash_attention",
                    "q", r.q);
  check_request(check, r);
  const Tensor out = allocate(r.q, with_last(r.q, r.v.sym_size(-1)));
  const Tensor statistics = keep_statistics ? allocate(r.q, with_last(r.q, 2), arithmetic_type(r.q)) : Tensor();
  Results results = {out, statistics, keep_remainder ? allocate(out) : Tensor()};
  if (!check.fake()) attend(check, r, results);
  return results;
}

// `deterministic` matters to the backward alone.
Tensor flash_attention(const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
                       const OptionalTensor& bias, bool causal, int64_t left, int64_t right,
                       std::optional<double> scale, double softcap, double dropout_p, const OptionalTensor& rng,
                       const OptionalTensor& slopes, bool /*deterministic*/) {
  return forward({q, k, v, mask, bias, {}, {}, 0, 0, causal, left, right, scale, softcap, dropout_p, rng, slopes}).out;
}

Tensor flash_attention_varlen(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& cu_q, const Tensor& cu_k,
                              SymInt max_q, SymInt max_k, bool causal, int64_t left, int64_t right,
                              std::optional<double> scale, double softcap, double dropout_p, const OptionalTensor& rng,
                              const OptionalTensor& slopes, bool /*deterministic*/) {
  Check("flash_attention_varlen", "q", q).indices("cu_seqlens_q", cu_q);
  return forward(
             {q, k, v, {}, {}, cu_q, cu_k, max_q, max_k, causal, left, right, scale, softcap, dropout_p, rng, slopes})
      .out;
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

std::tuple<Tensor, Tensor, Tensor> attention_forward(
    bool keep_remainder, const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask,
    const OptionalTensor& bias, const OptionalTensor& cu_q, const OptionalTensor& cu_k, SymInt max_q, SymInt max_k,
    bool causal, int64_t left, int64_t right, std::optional<double> scale, double softcap, double dropout_p,
    const OptionalTensor& rng, const OptionalTensor& slopes, const OptionalTensor& rel_pos_h,
    const OptionalTensor& rel_pos_w, int64_t grid_h, int64_t grid_w, bool /*deterministic*/) {
  const Results results =
      forward({q,     k,     v,       mask,      bias, cu_q,   cu_k,      max_q,     max_k,  causal, left,
               right, scale, softcap, dropout_p, rng,  slopes, rel_pos_h, rel_pos_w, grid_h, grid_w},
              true, keep_remainder);
  return {results.out, results.statistics, keep_remainder ? results.remainder : empty_placeholder(q)};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor, Tensor> attention_backward(
    const Tensor& grad, const Tensor& out, const Tensor& statistics, const OptionalTensor& remainder, bool bias_grad,
    const Tensor& q, const Tensor& k, const Tensor& v, const OptionalTensor& mask, const OptionalTensor& bias,
    const OptionalTensor& cu_q, const OptionalTensor& cu_k, SymInt max_q, SymInt max_k, bool causal, int64_t left,
    int64_t right, std::optional<double> scale, double softcap, double dropout_p, const OptionalTensor& rng,
    const OptionalTensor& slopes, const OptionalTensor& rel_pos_h, const OptionalTensor& rel_pos_w, int64_t grid_h,
    int64_t grid_w, bool deterministic) {
  const Check check("_attention_backward", "q", q);
  const Request r = {q,      k,         v,         mask,   bias,   cu_q,         cu_k,      max_q,
                     max_k,  causal,    left,      right,  scale,  softcap,      dropout_p, rng,
                     slopes, rel_pos_h, rel_pos_w, grid_h, grid_w, deterministic};
  check_request(check, r);
  check.dtype("out", out, q.scalar_type());
  check.shape("out", out, with_last(q, v.sym_size(-1)));
  check.same_dtype_and_shape("grad", grad, out);
  if (given(remainder)) check.same_dtype_and_shape("remainder", *remainder, out);
  check.dtype("statistics", statistics, arithmetic_type(q));
  check.shape("statistics", statistics, with_last(q, 2));
  const auto wanted = [&](const OptionalTensor& t) { return bias_grad && given(t) ? allocate(*t) : Tensor(); };
  Gradients to = {allocate(q), allocate(k), allocate(v), wanted(bias), wanted(rel_pos_h), wanted(rel_pos_w)};
  if (!check.fake()) attend_backward(check, r, grad, {out, statistics, remainder.value_or(Tensor())}, to);
  const auto or_nothing = [&](const Tensor& t) { return t.defined() ? t : empty_placeholder(q); };
  return {to.q, to.k, to.v, or_nothing(to.bias), or_nothing(to.rel_pos_h), or_nothing(to.rel_pos_w)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "kv_cache_append(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor start) -> ()",
         kv_cache_append);
  define(m,
         "flash_attention_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? key_mask=None, "
         "int window=0, float? scale=None, float softcap=0., int lookahead=0, Tensor? alibi_slopes=None) -> Tensor",
         flash_attention_decode);

  const std::string scoring =
      "bool causal=False, int window_left=-1, int window_right=-1, float? scale=None, float softcap=0., "
      "float dropout_p=0., Tensor? rng=None, Tensor? alibi_slopes=None";
  const std::string dense = "Tensor q, Tensor k, Tensor v, Tensor? mask=None, Tensor? bias=None, ";
  define(m, ("flash_attention(" + dense + scoring + ", bool deterministic=False) -> Tensor").c_str(), flash_attention);
  const std::string packed =
      "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt "
      "max_seqlen_k, ";
  define(m, ("flash_attention_varlen(" + packed + scoring + ", bool deterministic=False) -> Tensor").c_str(),
         flash_attention_varlen);
  define(m,
         "rel_pos_attention(Tensor q, Tensor k, Tensor v, Tensor rel_pos_h, Tensor rel_pos_w, int grid_h, int grid_w, "
         "float? scale=None) -> Tensor",
         rel_pos_attention);

  // These take the arguments of all three. `bias_grad` also stands for the tables' gradients.
  const std::string all =
      dense + "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None, SymInt max_seqlen_q=0, SymInt max_seqlen_k=0, " +
      scoring +
      ", Tensor? rel_pos_h=None, Tensor? rel_pos_w=None, int grid_h=0, int grid_w=0, bool deterministic=False";
  define(m, ("_attention_forward(bool keep_remainder, " + all + ") -> (Tensor, Tensor, Tensor)").c_str(),
         attention_forward);
  define(m,
         ("_attention_backward(Tensor grad, Tensor out, Tensor statistics, Tensor? remainder, bool bias_grad, " + all +
          ") -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
             .c_str(),
         attention_backward);
}

}  // namespace bt
