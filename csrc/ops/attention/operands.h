// Checks and descriptions of the arguments that several attention ops have.
#pragma once
#include "ops/attention/flash_request.h"

namespace bt {

void check_heads(const Check& check, const Request& r, const char* k_name, const char* v_name);
void check_window(const Check& check, const char* name, i64 window);
void check_scoring(const Check& check, const Request& r, const SymInt& batch);

// Returns how many sequences there are.
SymInt check_offsets(const Check& check, const char* name, const Tensor& offsets);

// The offsets of packed sequences, as far as the host can see them. A GPU kernel checks its own.
struct Extent {
  i64 longest;
  bool covers_all = false;
};

// Checks their values. They count the `total` rows of the argument that is called `side`.
Extent extent_of(const Check& check, const char* name, const char* side, const Tensor& offsets, i64 maximum, i64 total);

// Both are [B, Lmax, Hk, size], or with a table [blocks, block size, Hk, size], in one dtype. The sizes may differ.
// Returns how many keys a sequence has room for.
SymInt check_caches(const Check& check, const Tensor& k_cache, const Tensor& v_cache, const OptionalTensor& block_table,
                    const SymInt& batch, const SymInt& head_size);
Pages describe_pages(const OptionalTensor& block_table, const Tensor& cache);

// On a CPU, the entries that hold a sequence's positions from `begin` up to `end`.
void check_entries(const Check& check, const Pages& pages, const Tensor& block_table, i64 b, i64 begin, i64 end);

// A log-sum-exp is [B, H, L] for a tensor of [B, L, H, D], and [H, total] for one of [total, H, D]. Kernels take it
// as [batch, length, heads, 1].
Shape lse_shape(const Tensor& like);
Operand describe_lse(const Tensor& lse);

// The results of an op's default overload, or of its overload `lse`.
template <bool kWithLse>
auto out_and_lse(const Results& results) {
  if constexpr (kWithLse) {
    return std::tuple{results.out, results.lse};
  } else {
    return results.out;
  }
}

Results allocate_results(const Check& check, const Request& r, const char* v_name, bool with_lse);

}  // namespace bt
