#include <algorithm>
#include <cmath>

#include "core/library.h"
#include "ops/attention/append_gpu.h"
#include "ops/attention/split_gpu.h"
#include "ops/attention/tiled_gpu.h"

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
  check.counts("start", start, k.sym_size(0));
  if (check.fake()) return;

  for (const auto& [name, cache] : {std::pair{"k_cache", &k_cache}, std::pair{"v_cache", &v_cache}}) {
    check.writable(name, *cache);
    check.apart(name, *cache, "k", k);
    check.apart(name, *cache, "v", v);
    check.apart(name, *cache, "start", start);
  }
  check.apart("k_cache", k_cache, "v_cache", v_cache);
  const i64 length = k.size(1), capacity = k_cache.size(1);
  if (const auto bad = check.outside(start, 0, capacity - length)) {
    check.fail("start", "must leave room in the cache, got ", *bad, " with ", length, " new rows and a capacity of ",
               capacity);
  }

  const Counts starts(start);
  const AppendParams p = {k.size(0),
                          length,
                          k.size(2),
                          capacity,
                          {k.size(3), describe(k), describe(k_cache)},
                          {v.size(3), describe(v), describe(v_cache)},
                          starts.counts};
  if (check.on_cpu()) return cpu::launch(cpu::append, p, k, v, starts, k_cache, v_cache);
  gpu::launch<gpu::Append>(gpu::flat_blocks(row_count(k), greater(p.k.width, p.v.width)), p, k, v, starts, k_cache,
                           v_cache);
}

struct Attended {
  Laid q, k, v;
  Counts lengths;
  const OptionalTensor& mask;
  const Tensor& out;
};

// Whether the time goes into reading the cache, not into arithmetic.
bool few_rows(const AttentionParams& p) { return p.queries == 1 || p.queries * p.group < 16; }

void attend_split_on_gpu(AttentionParams p, const Attended& t) {
  // Enough blocks to fill a large GPU several times, but none for fewer keys than repay its start.
  constexpr i64 kBlocks = 512, kLeastKeys = 256, kMostSplits = 64;
  const i64 rows = p.queries * p.group, groups = p.batch * p.kv_heads * ceil_div(rows, 4);
  const i64 keys = p.window > 0 ? lesser(p.capacity, p.window + p.queries) : p.capacity;
  p.splits = int(std::clamp<i64>(lesser(ceil_div(kBlocks, groups), ceil_div(keys, kLeastKeys)), 1, kMostSplits));
  const Tensor states = p.splits > 1 ? allocate(t.out, {gpu::state_offset(p, p.batch, 0, 0, 0)}, at::kFloat) : Tensor();
  const auto launch = [&]<typename Kernel>(Kernel) {
    gpu::launch<Kernel>(groups * p.splits, p, t.q, t.k, t.v, t.lengths, t.mask, t.out, states);
  };
  gpu::with_storage_type(p.k.dtype, [&]<typename T>(T) {
    rows == 1 ? launch(gpu::AttendSplit<T, 1>{}) : launch(gpu::AttendSplit<T, 4>{});
  });
  if (p.splits > 1) gpu::launch<gpu::MergeSplits>(gpu::MergeSplits::blocks(p), p, states, t.out);
}

void attend_tiled_on_gpu(const AttentionParams& p, const Attended& t) {
  const i64 blocks =
      p.batch * p.kv_heads * ceil_div(p.queries * p.group, gpu::kAttendRows) * ceil_div(p.value_size, 128);
  const auto launch = [&]<typename Kernel>(Kernel) {
    gpu::launch<Kernel>(blocks, p, t.q, t.k, t.v, t.lengths, t.mask, t.out);
  };
  gpu::with_storage_type(p.q.dtype, [&]<typename T>(T) {
    p.value_size <= 64 ? launch(gpu::AttendTiled<T, 64>{}) : launch(gpu::AttendTiled<T, 128>{});
  });
}

Tensor flash_attention_decode(const Tensor& q, const Tensor& k_cache, const Tensor& v_cache, const Tensor& lengths,
                              const OptionalTensor& key_mask, int64_t window, std::optional<double> scale,
                              double softcap) {
  const Check check("flash_attention_decode", "q", q);
  check.rank("q", q, 4, "[B, Lq, H, D]");
  check_caches(check, k_cache, v_cache, q.sym_size(0), q.sym_size(3));
  const SymInt heads = q.sym_size(2), kv_heads = k_cache.sym_size(2);
  check.that(holds(kv_heads.sym_gt(0)) && holds((heads % kv_heads).sym_eq(0)), "k_cache",
             "must have a number of heads that divides q's ", heads, ", got ", kv_heads);
  check.that(q.sym_size(3).sym_ge(1) & q.sym_size(3).sym_le(i64(kLargestHead)), "q",
             "must have a head size from 1 to 256, got ", q.sym_size(3));
  check.that(v_cache.sym_size(3).sym_le(i64(kLargestHead)), "v_cache", "must have a head size of at most 256, got ",
             v_cache.sym_size(3));
  check.counts("lengths", lengths, q.sym_size(0));
  if (given(key_mask)) {
    check.dtype("key_mask", *key_mask, at::kBool);
    check.shape("key_mask", *key_mask, {q.sym_size(0), k_cache.sym_size(1)});
  }
  check.that(window >= 0, "window", "must not be negative, got ", window);
  if (scale) check.finite("scale", *scale);
  check.at_least("softcap", softcap, 0);
  const Tensor out = allocate(q, with_last(q, v_cache.sym_size(3)));
  if (check.fake()) return out;

  const i64 capacity = k_cache.size(1);
  if (const auto bad = check.outside(lengths, 0, capacity)) {
    check.fail("lengths", "must fit in the cache, got ", *bad, " with a capacity of ", capacity);
  }
  if (out.numel() == 0) return out;
  check.that(q.size(1) * q.size(2) < INT32_MAX / 2, "q", "must have under 2^30 rows in a sequence, got shape ",
             q.sym_sizes());
  const Attended t = {
      with_unit_step(q), with_unit_step(k_cache), with_unit_step(v_cache), Counts(lengths), key_mask, out};
  const AttentionParams p = {.batch = q.size(0),
                             .queries = q.size(1),
                             .capacity = capacity,
                             .window = window < capacity ? window : 0,
                             .q = t.q.operand,
                             .k = t.k.operand,
                             .v = t.v.operand,
                             .out = describe(out),
                             .mask = describe(key_mask),
                             .lengths = t.lengths.counts,
                             .scale = real(scale.value_or(1 / std::sqrt(double(q.size(3))))),
                             .softcap = real(softcap),
                             .kv_heads = int(k_cache.size(2)),
                             .group = int(q.size(2) / k_cache.size(2)),
                             .head_size = int(q.size(3)),
                             .value_size = int(out.size(3)),
                             .splits = 1};
  if (check.on_cpu()) {
    cpu::launch(few_rows(p) ? cpu::attend_split : cpu::attend_tiled, p, t.q, t.k, t.v, t.lengths, key_mask, out);
  } else {
    few_rows(p) ? attend_split_on_gpu(p, t) : attend_tiled_on_gpu(p, t);
  }
  return out;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "kv_cache_append(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor start) -> ()",
         kv_cache_append);
  define(m,
         "flash_attention_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? "
         "key_mask=None, "
         "int window=0, float? scale=None, float softcap=0.) -> Tensor",
         flash_attention_decode);
}

}  // namespace bt
