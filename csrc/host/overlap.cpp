#include "host/overlap.h"

#include <algorithm>

#include "common/portable.h"

namespace bt {
namespace {

// Any multiple of `stride`, from 0 to `max_times` times.
struct Term {
  i64 stride, max_times;
};
using Terms = c10::SmallVector<Term, 12>;

void add_term(Terms& terms, i64 stride, i64 max_times) {
  if (stride == 0 || max_times == 0) return;
  auto at = std::find_if(terms.begin(), terms.end(), [&](const Term& term) { return term.stride <= stride; });
  if (at != terms.end() && at->stride == stride) {
    at->max_times += max_times;
  } else {
    terms.insert(at, {stride, max_times});
  }
}

i64 max_sum(c10::ArrayRef<Term> terms) {
  i64 total = 0;
  for (const Term& term : terms) total += term.stride * term.max_times;
  return total;
}

// Whether the terms, largest stride first, can add up to `target`. Slices of one tensor leave few choices at
// each step.
bool can_sum(c10::ArrayRef<Term> terms, i64 target, i64& budget) {
  if (target < 0 || terms.empty()) return target == 0;
  const Term term = terms.front();
  const i64 min_times = ceil_div(max<i64>(target - max_sum(terms.slice(1)), 0), term.stride);
  for (i64 times = min_times; times <= min(term.max_times, target / term.stride); ++times) {
    if (--budget < 0 || can_sum(terms.slice(1), target - times * term.stride, budget)) return true;
  }
  return false;
}

bool can_sum(const Terms& terms, i64 target) {
  i64 budget = 1 << 20;
  return can_sum(terms, target, budget);
}

// Adds the offsets of t's bytes from its first, and returns the largest.
i64 add_bytes(Terms& terms, const at::Tensor& t) {
  const i64 before = max_sum(terms);
  add_term(terms, 1, t.element_size() - 1);
  for (i64 d = 0; d < t.dim(); ++d) add_term(terms, t.stride(d) * t.element_size(), t.size(d) - 1);
  return max_sum(terms) - before;
}

}  // namespace

bool overlaps_itself(const at::Tensor& t) {
  if (t.is_non_overlapping_and_dense() || t.numel() == 0) return false;
  // Two distinct indices first differ in some dimension d, by at least 1. In each later dimension they differ by any
  // amount, of either sign. They share an element if those differences, times the strides, can cancel.
  for (i64 d = 0; d < t.dim(); ++d) {
    if (t.size(d) == 1) continue;
    Terms terms;
    add_term(terms, t.stride(d), t.size(d) - 2);
    i64 target = -t.stride(d);
    for (i64 later = d + 1; later < t.dim(); ++later) {
      add_term(terms, t.stride(later), 2 * (t.size(later) - 1));
      target += t.stride(later) * (t.size(later) - 1);
    }
    if (can_sum(terms, target)) return true;
  }
  return false;
}

bool overlap(const at::Tensor& a, const at::Tensor& b) {
  if (!a.is_alias_of(b) || a.numel() == 0 || b.numel() == 0) return false;
  // They overlap if (a byte's offset from a's start) + (its offset back from b's end) can equal the distance between
  // those two points.
  Terms terms;
  add_bytes(terms, a);
  const i64 b_last = b.storage_offset() * b.element_size() + add_bytes(terms, b);
  return can_sum(terms, b_last - a.storage_offset() * a.element_size());
}

bool same_elements(const at::Tensor& a, const at::Tensor& b) {
  bool same = a.element_size() == b.element_size() && a.storage_offset() == b.storage_offset();
  for (i64 back = 1; same && back <= a.dim(); ++back) {
    same =
        a.size(-back) == 1 || (back <= b.dim() && a.size(-back) == b.size(-back) && a.stride(-back) == b.stride(-back));
  }
  return same;
}

}  // namespace bt
