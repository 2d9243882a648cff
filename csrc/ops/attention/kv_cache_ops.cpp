#include "host/library.h"
#include "ops/attention/kv_cache_gpu.h"
#include "ops/attention/operands.h"

namespace bt {
namespace {

// Whether one cache is the other, some whole blocks further on. A server then keeps keys and values in one pool, and
// its table keeps them apart.
bool are_one_pool(const Tensor& k_cache, const Tensor& v_cache) {
  if (!k_cache.is_alias_of(v_cache) || k_cache.sizes() != v_cache.sizes() || k_cache.strides() != v_cache.strides())
    return false;
  const i64 distance = v_cache.storage_offset() - k_cache.storage_offset();
  return distance != 0 && k_cache.stride(0) > 0 && distance % k_cache.stride(0) == 0;
}

void check_destinations(const Check& check, const AppendParams& p, AppendIndices in, const OptionalTensor& table) {
  for (i64 b = 0; b < p.sequences; ++b) {
    const i64 start = read_index(in.start, p.start, b), rows = new_rows(p, in, b);
    check.that(start >= 0 && start <= p.capacity - rows, "start", "must leave room in the cache, got ", start, " with ",
               rows, " new rows and a capacity of ", p.capacity);
    if (given(table)) check_entries(check, p.pages, *table, b, start, start + rows);
  }
}

void kv_cache_append(const Tensor& k, const Tensor& v, const Tensor& k_cache, const Tensor& v_cache,
                     const Tensor& start, const OptionalTensor& block_table, const OptionalTensor& cu_seqlens) {
  const Check check("kv_cache_append", "k", k);
  const bool packed = given(cu_seqlens);
  check.rank("k", k, packed ? 3 : 4, packed ? "[total, Hk, D] with cu_seqlens" : "[B, L, Hk, D]");
  const SymInt batch = packed ? check_offsets(check, "cu_seqlens", *cu_seqlens) : k.sym_size(0);
  const SymInt capacity = check_caches(check, k_cache, v_cache, block_table, batch, k.sym_size(-1));
  Shape shape(k.sym_sizes().begin(), k.sym_sizes().end());
  shape[k.dim() - 2] = k_cache.sym_size(2);
  check.shape("k", k, shape);
  check.floating("v", v);
  check.shape("v", v, with_last(k, v_cache.sym_size(3)));
  check.per_sequence("start", start, batch);
  if (check.fake()) return;

  for (const auto& [name, cache] : {std::pair{"k_cache", &k_cache}, std::pair{"v_cache", &v_cache}}) {
    check.writable(name, *cache);
    check.no_overlap(name, *cache, "k", k);
    check.no_overlap(name, *cache, "v", v);
    check.no_overlap(name, *cache, "start", start);
    if (given(block_table)) check.no_overlap(name, *cache, "block_table", *block_table);
    if (packed) check.no_overlap(name, *cache, "cu_seqlens", *cu_seqlens);
  }
  if (!given(block_table) || !are_one_pool(k_cache, v_cache)) check.no_overlap("k_cache", k_cache, "v_cache", v_cache);
  if (packed) extent_of(check, "cu_seqlens", "k", *cu_seqlens, k.size(0), k.size(0));

  const PerSequenceTensor starts(start), offsets = packed ? PerSequenceTensor(*cu_seqlens) : PerSequenceTensor();
  const auto operands = [&](const Tensor& source, const Tensor& cache) {
    return AppendOperands{source.size(-1), describe(packed ? source.unsqueeze(0) : source), describe(cache)};
  };
  const AppendParams p = {batch.expect_int(),    k.size(-3),           k.size(-2),
                          capacity.expect_int(), operands(k, k_cache), operands(v, v_cache),
                          starts.counts,         offsets.counts,       describe_pages(block_table, k_cache)};
  if (p.sequences == 0) return;
  if (check.on_cpu()) {
    const auto data = [](const auto& t) { return cpu::address<const void>(present(t)); };
    check_destinations(check, p, {data(starts), data(offsets), data(block_table)}, block_table);
    return cpu::launch(cpu::append, p, k, v, starts, offsets, block_table, k_cache, v_cache);
  }
  Tensor faults;
  if (gpu::is_checked_first(p)) {
    faults = allocate(k, {1}, at::kFloat);
    gpu::launch<gpu::CheckAppend>(1, p, starts, offsets, block_table, faults);
  } else if (!starts.tensor.defined()) {  // a number, which the host can read
    check_destinations(check, p, {}, {});
  }
  gpu::launch<gpu::Append>(gpu::flat_blocks(row_count(k), max(p.k.width, p.v.width)), p, k, v, starts, offsets,
                           block_table, faults, k_cache, v_cache);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "kv_cache_append(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor start, "
         "Tensor? block_table=None, Tensor? cu_seqlens=None) -> ()",
         kv_cache_append);
}

}  // namespace bt
