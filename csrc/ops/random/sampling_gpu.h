#pragma once
#include "gpu/rows.h"
#include "ops/random/radix_select.h"

namespace bt {
namespace gpu {

// A block per row makes every pass.
struct Sample {
  typedef SampleParams Params;
  typedef SampleShared Shared;
  BT_CONST int kThreads = kSampleThreads;

  static BT_FN Cut filter(Place at, BT_SHARED Shared& shared, Logits x, Cut cut, bool by_weight) {
    for (int shift = kFirstShift; shift >= 0; shift -= 8) {
      const u64 amount = histogram(at, shared, x, cut, shift, by_weight);
      const bool alone = shared.count[narrow_cut(at, shared, *x.p, cut, shift, by_weight, amount)] == 1;
      barrier();
      if (alone) break;
    }
    return after_cut(cut);
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* logits,
                        BT_GLOBAL const i64* rng, BT_GLOBAL i64* tokens) {
    Logits x = {&p, logits, at.block, 0, p.width, 0.0f};
    i64 token = token_of(find_best(at, shared, x));
    x.best = load_logits(x, token, token + 1).v[0];
    if (!has_a_token(x)) {
      report_no_token(at, x);
    } else if (p.top_k > 1) {
      Cut cut = {0, 0, 0};
      if (p.top_k < p.width) cut = filter(at, shared, x, cut, false);
      if (p.top_p >> 32 == 0) cut = filter(at, shared, x, cut, true);
      const i64 length = range_length(x);
      token = draw_token(at, shared, x, cut.min_key, rng, length, weight_of_range(at, x, cut.min_key, length));
    }
    if (at.rank == 0) tokens[x.row] = token;
  }
};

enum SampleGoal : int { kNoPass, kFindBest, kCutTopK, kCutTopP, kWeighSurvivors, kDrawToken };

struct SamplePass {
  SampleGoal goal;
  int shift;  // of the byte that a cut is narrowed by
};

struct SampleInPartsParams {
  SampleParams base;
  i64 parts, part_width;
  SamplePass previous, current;
};

// What a block leaves for the next launch: a histogram, or one number in its first bin, and then the search so far.
enum SampleRecordField : int { kBestToken = kSampleThreads, kCutMinKey, kCutPrefix, kCutRest, kSampleRecord };

// For a few long rows, one pass by a block for each part of a row. Every block first merges what all the parts found in
// the pass before, so they agree without waiting for one another. The last pass has one block per row.
struct SampleInParts {
  typedef SampleInPartsParams Params;
  typedef SampleShared Shared;
  BT_CONST int kThreads = kSampleThreads;

  static BT_FN bool is_cut(SampleGoal goal) { return goal == kCutTopK || goal == kCutTopP; }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& s, BT_GLOBAL const void* logits,
                        BT_GLOBAL const i64* rng, BT_GLOBAL const i64* before, BT_GLOBAL i64* after,
                        BT_GLOBAL i64* tokens) {
    BT_CONSTANT SampleParams& p = s.base;
    const SampleGoal done = s.previous.goal, goal = s.current.goal;
    i64 row = at.block;
    const i64 begin = goal == kDrawToken ? 0 : pop_index(row, s.parts) * s.part_width;
    Logits x = {&p, logits, row, begin, goal == kDrawToken ? p.width : min(begin + s.part_width, i64(p.width)), 0.0f};
    BT_GLOBAL const i64* records = before + row * s.parts * kSampleRecord;
    BT_GLOBAL i64* own = after + at.block * kSampleRecord;
    if (goal == kFindBest) {
      const u64 top = find_best(at, shared, x);
      if (at.rank == 0) own[0] = i64(top);
      return;
    }

    // Merge the pass before. Where it left one number for each part, a thread takes one.
    const u64 of_part = at.rank < s.parts ? u64(records[at.rank * kSampleRecord]) : u64(0);
    i64 token = 0;
    Cut cut = {0, 0, 0};
    if (done == kFindBest) {
      token = token_of(reduce_block<Max, kThreads>(at, shared.slots, of_part));
    } else {
      token = records[kBestToken];
      cut = Cut{u64(records[kCutMinKey]), u64(records[kCutPrefix]), u64(records[kCutRest])};
    }
    x.best = load_logits(x, token, token + 1).v[0];
    if (is_cut(done) && has_a_token(x)) {
      u64 amount = 0;
      for (i64 part = 0; part < s.parts; ++part) amount += u64(records[part * kSampleRecord + at.rank]);
      narrow_cut(at, shared, p, cut, s.previous.shift, done == kCutTopP, amount);
      if (s.previous.shift == 0) cut = after_cut(cut);
    }

    // Make this one.
    if (goal == kDrawToken) {
      if (!has_a_token(x)) {
        report_no_token(at, x);
      } else if (p.top_k > 1) {
        token = draw_token(at, shared, x, cut.min_key, rng, s.part_width, of_part);
      }
      if (at.rank == 0) tokens[row] = token;
      return;
    }
    u64 amount = 0;
    if (has_a_token(x)) {
      amount = is_cut(goal) ? histogram(at, shared, x, cut, s.current.shift, goal == kCutTopP)
                            : reduce_block<Sum, kThreads>(at, shared.slots,
                                                          weight_of_range(at, x, cut.min_key, range_length(x)));
    }
    own[at.rank] = i64(amount);
    if (at.rank != 0) return;
    own[kBestToken] = token;
    own[kCutMinKey] = i64(cut.min_key);
    own[kCutPrefix] = i64(cut.prefix);
    own[kCutRest] = i64(cut.rest);
  }
};

BT_KERNEL(Sample)
BT_KERNEL(SampleInParts)

}  // namespace gpu
}  // namespace bt
