#include "ops/attention/operands.h"

namespace bt {

void check_heads(const Check& check, const Request& r, const char* k_name, const char* v_name) {
  const SymInt heads = r.q.sym_size(-2), kv_heads = r.k.sym_size(-2), size = r.q.sym_size(-1);
  check.that(holds(kv_heads.sym_gt(0)) && holds((heads % kv_heads).sym_eq(0)), k_name,
             "must have a number of heads that divides q's ", heads, ", got ", kv_heads);
  check.that(size.sym_ge(1) & size.sym_le(i64(kMaxHead)), "q", "must have a head size from 1 to ", kMaxHead, ", got ",
             size);
  check.that(r.v.sym_size(-1).sym_le(i64(kMaxHead)), v_name, "must have a head size of at most ", kMaxHead, ", got ",
             r.v.sym_size(-1));
}

void check_window(const Check& check, const char* name, i64 window) {
  check.that(window >= -1, name, "must be -1 or more, got ", window);
}

void check_scoring(const Check& check, const Request& r, const SymInt& batch) {
  if (r.scale) check.finite("scale", *r.scale);
  check.at_least("softcap", r.softcap, 0);
  const SymInt heads = r.q.sym_size(-2);
  check.floating("sinks", r.sinks, {heads});
  if (!given(r.alibi_slopes)) return;
  check.dtype("alibi_slopes", *r.alibi_slopes, at::kFloat);
  check.shape("alibi_slopes", *r.alibi_slopes, r.alibi_slopes->dim() == 2 ? Shape{batch, heads} : Shape{heads});
}

SymInt check_offsets(const Check& check, const char* name, const Tensor& offsets) {
  check.indices(name, offsets);
  check.that(offsets.dim() == 1 && holds(offsets.sym_size(0).sym_ge(1)), name, "must be [sequences + 1], got shape ",
             offsets.sym_sizes());
  return offsets.sym_size(0) - 1;
}

Extent extent_of(const Check& check, const char* name, const char* side, const Tensor& offsets, i64 maximum,
                 i64 total) {
  if (!check.on_cpu()) return {min(maximum, total)};
  const void* data = offsets.const_data_ptr();
  const DType dtype = dtype_of(offsets);
  const auto at = [&, step = offsets.stride(0)](i64 i) { return read_index(data, dtype, i * step); };
  i64 longest = 0;
  for (i64 i = 0, count = offsets.size(0); i < count; ++i) {
    check.that(at(i) >= 0 && at(i) <= total, name, "must stay within the ", total, " rows of ", side, ", got ", at(i));
    if (i == 0) continue;
    check.that(at(i) >= at(i - 1), name, "must not decrease, got ", at(i), " after ", at(i - 1));
    check.that(at(i) - at(i - 1) <= maximum, name, "must rise by at most max_seqlen_", side, ", ", maximum, ", got ",
               at(i), " after ", at(i - 1));
    longest = max(longest, at(i) - at(i - 1));
  }
  return {longest, at(0) == 0 && at(offsets.size(0) - 1) == total};
}

SymInt check_caches(const Check& check, const Tensor& k_cache, const Tensor& v_cache, const OptionalTensor& block_table,
                    const SymInt& batch, const SymInt& head_size) {
  const bool paged = given(block_table);
  check.floating("k_cache", k_cache);
  check.rank("k_cache", k_cache, 4, paged ? "[blocks, block size, Hk, D]" : "[B, Lmax, Hk, D]");
  const SymInt rows = k_cache.sym_size(1);
  check.shape("k_cache", k_cache, {paged ? k_cache.sym_size(0) : batch, rows, k_cache.sym_size(2), head_size});
  check.dtype("v_cache", v_cache, k_cache.scalar_type());
  check.rank("v_cache", v_cache, 4, paged ? "[blocks, block size, Hk, Dv]" : "[B, Lmax, Hk, Dv]");
  check.shape("v_cache", v_cache, with_last(k_cache, v_cache.sym_size(3)));
  if (!paged) return rows;
  check.indices("block_table", *block_table);
  check.rank("block_table", *block_table, 2, "[B, blocks of a sequence]");
  check.shape("block_table", *block_table, {batch, block_table->sym_size(1)});
  return rows * block_table->sym_size(1);
}

Pages describe_pages(const OptionalTensor& block_table, const Tensor& cache) {
  return {describe(block_table), cache.size(1), cache.size(0)};
}

void check_entries(const Check& check, const Pages& pages, const Tensor& block_table, i64 b, i64 begin, i64 end) {
  const void* table = block_table.const_data_ptr();
  if (const i64 entry = find_bad_entry(pages, table, b, begin, end, 0, 1); entry >= 0) {
    check.fail("block_table", "must name blocks of the cache, got ", table_entry(pages, table, b, entry), " at [", b,
               ", ", entry, "] for ", pages.blocks, " blocks");
  }
}

Shape lse_shape(const Tensor& like) {
  if (like.dim() == 3) return {like.sym_size(1), like.sym_size(0)};
  return {like.sym_size(0), like.sym_size(2), like.sym_size(1)};
}

Operand describe_lse(const Tensor& lse) {
  if (!lse.defined()) return {};
  return {{lse.dim() == 3 ? lse.stride(0) : 0, lse.stride(-1), lse.stride(-2)}, 1, dtype_of(lse), 0};
}

Results allocate_results(const Check& check, const Request& r, const char* v_name, bool with_lse) {
  const SymInt size = r.v.sym_size(-1);
  if (with_lse) check.that(size.sym_ge(1), v_name, "must have a feature at least for a log-sum-exp, got ", size);
  return {allocate(r.q, with_last(r.q, size)),
          with_lse ? allocate(r.q, lse_shape(r.q), arithmetic_type(r.q)) : Tensor()};
}

}  // namespace bt
