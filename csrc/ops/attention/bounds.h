// A GPU kernel checks the lengths and offsets of sequences, which the host cannot read.
#pragma once
#include "gpu/collectives.h"
#include "gpu/memory.h"
#include "ops/attention/flash.h"

namespace bt {
namespace gpu {

BT_FN bool fits(i64 first, i64 count, i64 maximum, i64 total) {
  return first >= 0 && count >= 0 && count <= maximum && first <= total - count;
}

// Whether a packed sequence's offsets are in range. If not, a thread that `reports` says so.
BT_FN bool check_packed(Place at, BT_CONSTANT AttentionParams& p, Head h, bool reports) {
  const bool queries_fit = fits(h.first_query, h.queries, p.queries, p.packed_queries);
  if (queries_fit && fits(h.first_key, h.keys, p.keys, p.packed_keys)) return true;
  if (reports && !queries_fit) {
    report(at,
           "brotensor::flash_attention_varlen: cu_seqlens_q must rise within q, by at most max_seqlen_q, got a fault "
           "in sequence ",
           h.b);
  } else if (reports) {
    report(at,
           "brotensor::flash_attention_varlen: cu_seqlens_k must rise within k, by at most max_seqlen_k, got a fault "
           "in sequence ",
           h.b);
  }
  return false;
}

// The same for any sequence. A block that fails this must return at once: after a report that it might come back
// from, nvcc no longer takes a warp to be converged.
template <bool kMayBeCached = true>
BT_FN bool check_bounds(Place at, BT_CONSTANT AttentionParams& p, Head h) {
  if (p.packed && !(kMayBeCached && p.cached)) return check_packed(at, p, h, at.rank == 0);
  const bool queries_fit = !p.packed || fits(h.first_query, h.queries, p.queries, p.packed_queries);
  if (queries_fit && h.keys >= 0 && h.keys <= p.keys) return true;
  if (at.rank == 0 && !queries_fit) {
    report(at,
           "brotensor::flash_attention_decode: cu_seqlens_q must rise within q, by at most max_seqlen_q, got a fault "
           "in sequence ",
           h.b);
  } else if (at.rank == 0) {
    report(at, "brotensor::flash_attention_decode: lengths must fit in the cache, got ", h.keys);
  }
  return false;
}

// The same for the entries of a block table that hold some keys. Each warp reads them all, so that all agree.
BT_FN bool check_pages(Place at, BT_CONSTANT AttentionParams& p, AttentionInputs in, Head h, int begin, int end) {
  const i64 own = find_bad_entry(p.pages, in.block_table, h.b, u32(begin), u32(end), lane_of(at), kWarp);
  if (warp_uniform(int(reduce_lanes<Or>(u64(own >= 0), kWarp))) == 0) return true;
  if (own >= 0 && at.rank < kWarp) {
    report(at, "brotensor::flash_attention_decode: block_table must name blocks of the cache, got ",
           table_entry(p.pages, in.block_table, h.b, own));
  }
  return false;
}

}  // namespace gpu
}  // namespace bt
