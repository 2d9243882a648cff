#include "host/library.h"
#include "ops/attention/operands.h"
#include "ops/attention/rope_append_gpu.h"

namespace bt {
namespace {

// As [B, L, R/2].
Operand describe_angles(const Tensor& table) {
  Operand operand = describe(table);
  if (table.dim() == 2) std::swap(operand.stride[0], operand.stride[1]);
  return operand;
}

Tensor qkv_rope_append(const Tensor& qkv, const Tensor& cos, const Tensor& sin, const Tensor& k_cache,
                       const Tensor& v_cache, const Tensor& start, const OptionalTensor& q_weight,
                       const OptionalTensor& k_weight, double eps, double weight_offset, bool interleaved) {
  const Check check("qkv_rope_append", "qkv", qkv);
  check.rank("qkv", qkv, 4, "[B, L, H + 2 Hk, D]");
  const SymInt batch = qkv.sym_size(0), length = qkv.sym_size(1), width = qkv.sym_size(3);
  check_caches(check, k_cache, v_cache, std::nullopt, batch, width);
  check.shape("v_cache", v_cache, k_cache.sym_sizes());
  const SymInt heads = qkv.sym_size(2) - 2 * k_cache.sym_size(2);
  check.that(heads.sym_ge(0), "qkv", "must have at least twice the caches' ", k_cache.sym_size(2), " heads, got shape ",
             qkv.sym_sizes());
  check.floating("cos", cos);
  const bool fits =
      (cos.dim() == 2 || (cos.dim() == 3 && holds(cos.sym_size(0).sym_eq(1) | cos.sym_size(0).sym_eq(batch)))) &&
      holds(cos.sym_size(-2).sym_eq(length)) && holds((2 * cos.sym_size(-1)).sym_le(width));
  check.that(fits, "cos", "must be [L, R/2] or [B, L, R/2], with R at most D, for qkv of shape ", qkv.sym_sizes(),
             ", got shape ", cos.sym_sizes());
  check.floating("sin", sin, cos.sym_sizes());
  check.per_sequence("start", start, batch);
  check.floating("q_weight", q_weight, {width});
  check.floating("k_weight", k_weight, {width});
  check.at_least("eps", eps, 0);
  check.finite("weight_offset", weight_offset);
  check.that(given(q_weight) || given(k_weight) || weight_offset == 0, "weight_offset",
             "needs a weight to be added to, got ", weight_offset);
  const Tensor q = allocate(qkv, {batch, length, heads, width});
  if (check.fake()) return q;

  const std::pair<const char*, const Tensor*> inputs[] = {{"qkv", &qkv},
                                                          {"cos", &cos},
                                                          {"sin", &sin},
                                                          {"start", &start},
                                                          {"q_weight", present(q_weight)},
                                                          {"k_weight", present(k_weight)}};
  for (const auto& [name, cache] : {std::pair{"k_cache", &k_cache}, std::pair{"v_cache", &v_cache}}) {
    check.writable(name, *cache);
    for (const auto& [input_name, input] : inputs) {
      if (input) check.no_overlap(name, *cache, input_name, *input);
    }
  }
  check.no_overlap("k_cache", k_cache, "v_cache", v_cache);
  if (const auto bad = check.first_out_of_range(start, 0, k_cache.size(1) - qkv.size(1)))
    check.fail("start", "must leave room in the cache, got ", *bad, " with ", length, " new rows and a capacity of ",
               k_cache.size(1));
  if (qkv.numel() == 0) return q;

  const PerSequenceTensor starts(start);
  const RopeAppendParams p = {.batch = qkv.size(0),
                              .length = qkv.size(1),
                              .heads = q.size(2),
                              .kv_heads = k_cache.size(2),
                              .width = qkv.size(3),
                              .pairs = cos.size(-1),
                              .capacity = k_cache.size(1),
                              .qkv = describe(qkv),
                              .q = describe(q),
                              .k_cache = describe(k_cache),
                              .v_cache = describe(v_cache),
                              .cos = describe_angles(cos),
                              .sin = describe_angles(sin),
                              .q_weight = describe(q_weight),
                              .k_weight = describe(k_weight),
                              .start = starts.counts,
                              .eps = real(eps),
                              .weight_offset = real(weight_offset),
                              .interleaved = interleaved};
  if (check.on_cpu()) {
    cpu::launch(cpu::rope_append, p, qkv, cos, sin, starts, q_weight, k_weight, q, k_cache, v_cache);
  } else {
    gpu::launch<gpu::RopeAppend>(gpu::row_blocks(row_count(qkv), p.width), p, qkv, cos, sin, starts, q_weight, k_weight,
                                 q, k_cache, v_cache);
  }
  return q;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "qkv_rope_append(Tensor qkv, Tensor cos, Tensor sin, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor start, "
         "Tensor? q_weight=None, Tensor? k_weight=None, float eps=1e-06, float weight_offset=0., "
         "bool interleaved=False) -> Tensor",
         qkv_rope_append);
}

}  // namespace bt
