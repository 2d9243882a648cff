// The GPU line engine. Along the lines, a team of threads has each. Across them, a thread has a pack of eight lines,
// and a block's warps take turns at the positions. Later passes find their line in cache.
#pragma once
#include "common/reduction.h"
#include "gpu/element.h"
#include "gpu/rows.h"

namespace bt {
namespace gpu {

BT_FN i64 line_count(BT_CONSTANT LineParams& p) {
  return (p.across ? ceil_div(p.size[0], kStrip) : p.size[0]) * p.size[1] * p.size[2] * p.chunks;
}

template <bool kAcross>
struct LineShare {
  typedef RowShared Shared;
};
template <>
struct LineShare<true> {
  typedef StripShared Shared;
};

// A thread's place. One that has no line still takes part in the reductions.
struct LineSpot {
  i64 line, middle, last, chunk;
  i64 begin, end;
  Row row;
};

template <typename Formula, bool kAcross>
struct LinePasses {
  typedef LineParams Params;
  typedef typename LineShare<kAcross>::Shared Shared;
  BT_CONST int kThreads = kRowThreads, kOwn = kAcross ? kPack : 1;

  static BT_FN LineSpot spot(Place at, BT_CONSTANT Params& p) {
    const Row row = row_of(at, line_count(p), p.chunk);
    i64 flat = kAcross ? at.block : row.index;
    const i64 inner = peel(flat, kAcross ? ceil_div(p.size[0], kStrip) : p.chunks),
              outer = peel(flat, kAcross ? p.chunks : p.size[0]);
    const i64 chunk = kAcross ? outer : inner, middle = peel(flat, p.size[1]), begin = chunk * p.chunk;
    const i64 line = kAcross ? inner * kStrip + lane_of(at) * kPack : flat < p.size[2] ? outer : p.size[0];
    return {line, middle, flat, chunk, begin, kAcross || line < p.size[0] ? lesser(p.length, begin + p.chunk) : begin,
            row};
  }

  static BT_FN i64 index_of(BT_CONSTANT LineOperand& t, LineSpot own, i64 line, i64 along) {
    return t.first + line * t.stride[0] + own.middle * t.stride[1] + own.last * t.stride[2] + along * t.step;
  }

  static BT_FN Span span_at(BT_CONSTANT Params& p, BT_CONSTANT LineOperand& t, LineSpot own, i64 position) {
    return {index_of(t, own, own.line, position), kAcross ? t.stride[0] : t.step,
            kAcross ? p.size[0] - own.line : own.end - position, t.dtype, t.wide};
  }

  // A mask or a number comes as float32.
  static BT_FN Raw fetch_input(BT_GLOBAL const void* data, Span s, float number) {
    if (s.dtype != kAbsent && s.dtype != kBool) return fetch(data, s);
    Pack pack = splat(number);
    BT_UNROLL
    for (int i = 0; i < kPack; ++i) {
      if (s.dtype == kBool && i < s.count) pack.v[i] = read_stored<float, b8>(data, s.first + i * s.step);
    }
    return round_to(kF32, pack);
  }

  static BT_FN Pack reduce(Place at, BT_SHARED RowShared& shared, LineSpot own, bool peak, Pack sums) {
    return splat(peak ? reduce_row<Max>(at, shared, own.row, sums.v[0])
                      : reduce_row<Sum>(at, shared, own.row, sums.v[0]));
  }

  static BT_FN Pack reduce(Place at, BT_SHARED StripShared& shared, LineSpot, bool, Pack sums) {
    return sum_strip(at, shared, sums);
  }

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* in0,
                        BT_GLOBAL const void* in1, BT_GLOBAL const void* in2, BT_GLOBAL const void* in3,
                        BT_GLOBAL const void* in4, BT_GLOBAL const void* given0, BT_GLOBAL const void* given1,
                        BT_GLOBAL const void* given2, BT_GLOBAL const void* given3, BT_GLOBAL const void* given4,
                        BT_GLOBAL const void* given5, BT_GLOBAL const void* given6, BT_GLOBAL void* out0,
                        BT_GLOBAL void* out1, BT_GLOBAL void* result0, BT_GLOBAL void* result1, BT_GLOBAL void* result2,
                        BT_GLOBAL void* result3, BT_GLOBAL void* result4) {
    BT_GLOBAL const void* in[kLineInputs] = {in0, in1, in2, in3, in4};
    BT_GLOBAL const void* given[kLineConstants] = {given0, given1, given2, given3, given4, given5, given6};
    BT_GLOBAL void* out[kLineOutputs] = {out0, out1};
    BT_GLOBAL void* result[kLineResults] = {result0, result1, result2, result3, result4};
    const LineSpot own = spot(at, p);
    const Arguments<float> args = arguments_of<float, float>(p);
    Line<float> lines[kOwn] = {};
    BT_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      lines[i].length = float(own.end - own.begin);
      BT_UNROLL
      for (int k = 0; k < kLineConstants; ++k) {
        if (k >= Formula::kConstants || own.line + i >= p.size[0]) continue;
        const i64 index = index_of(p.given[k], own, quotient(own.line + i, p.given[k].group), 0);
        lines[i].given[k] = read_element(given[k], p.given[k].dtype, index, number_as(0.0f, p.given[k].number));
      }
      Formula::settle(0, lines[i], args);
    }

    BT_UNROLL
    for (int pass = 0; pass < Formula::kPasses; ++pass) {
      const bool peak = pass == 0 && (Formula::kStyle & kPeakFirst) != 0;
      Pack sums[kLineTerms] = {};
      if (peak) sums[0] = splat(-math::infinity());
      for (i64 position = own.begin + (kAcross ? warp_of(at) : own.row.first); position < own.end;
           position += kAcross ? kStripWarps : own.row.jump) {
        // Every load is issued before the first is needed.
        Raw raw[Formula::kInputs];
        Pack inputs[Formula::kInputs], outputs[kLineOutputs];
        BT_UNROLL
        for (int k = 0; k < Formula::kInputs; ++k)
          raw[k] = fetch_input(in[k], span_at(p, p.in[k], own, position), number_as(0.0f, p.in[k].number));
        BT_UNROLL
        for (int k = 0; k < Formula::kInputs; ++k)
          inputs[k] = unpack(raw[k], p.in[k].dtype == kF16 || p.in[k].dtype == kBF16 ? p.in[k].dtype : kF32);
        float part[kLineTerms] = {};
        BT_UNROLL
        for (int i = 0; i < kPack; ++i) {
          Element<float> e = {};
          BT_UNROLL
          for (int k = 0; k < Formula::kInputs; ++k) e.in[k] = inputs[k].v[i];
          e.position = float(int(position) + i);
          Formula::visit(pass, lines[i % kOwn], e, args);
          BT_UNROLL
          for (int k = 0; k < kLineOutputs; ++k) outputs[k].v[i] = e.out[k];
          BT_UNROLL
          for (int t = 0; t < kLineTerms; ++t) {
            if (t >= Formula::terms(pass) || (!kAcross && position + i >= own.end)) continue;
            if (peak && t == 0) {
              sums[0].v[0] = greater(sums[0].v[0], e.term[0]);
            } else if (kAcross) {
              sums[t].v[i] += e.term[t];
            } else {
              part[t] += e.term[t];
            }
          }
        }
        BT_UNROLL
        for (int t = 0; t < kLineTerms; ++t) sums[t].v[0] += part[t];
        BT_UNROLL
        for (int k = 0; k < kLineOutputs; ++k) {
          if (k < Formula::kOutputs && pass + 1 == Formula::kPasses && p.out[k].dtype != kAbsent)
            store(out[k], span_at(p, p.out[k], own, position), outputs[k]);
        }
      }
      BT_UNROLL
      for (int t = 0; t < kLineTerms; ++t) {
        if (t >= Formula::terms(pass)) continue;
        const Pack totals = reduce(at, shared, own, peak && t == 0, sums[t]);
        BT_UNROLL
        for (int i = 0; i < kOwn; ++i) lines[i].total[t] = totals.v[i];
      }
      BT_UNROLL
      for (int i = 0; i < kOwn; ++i) Formula::settle(pass + 1, lines[i], args);
    }

    if (kAcross ? warp_of(at) > 0 : !own.row.leader) return;
    BT_UNROLL
    for (int k = 0; k < kLineResults; ++k) {
      BT_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        if (k >= Formula::kResults || p.result[k].dtype == kAbsent || own.line + i >= p.size[0]) continue;
        write_element(result[k], p.result[k].dtype, index_of(p.result[k], own, own.line + i, own.chunk),
                      lines[i].result[k]);
      }
    }
  }
};

}  // namespace gpu
}  // namespace bt

#define BT_LINES(Formula)               \
  namespace gpu {                       \
  BT_KERNEL(LinePasses<Formula, false>) \
  }

#define BT_LINES_BOTH_WAYS(Formula)    \
  BT_LINES(Formula)                    \
  namespace gpu {                      \
  BT_KERNEL(LinePasses<Formula, true>) \
  }
