// GGUF's block formats. A block is one, two or eight groups of 32 values, and a value is scale (code - zero) + min,
// with an unsigned code of one byte. ops/quant/decoder.h says where each type keeps those.
#pragma once
#include "common/portable.h"

namespace bt {

// The tuned types have products of their own, and a quantiser. The others share their products.
#define BT_TUNED_TYPES(X) \
  X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q8_0) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ4_NL) X(IQ4_XS) X(MXFP4)
#define BT_OTHER_TYPES(X) X(IQ1_S) X(IQ1_M) X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(TQ1_0) X(TQ2_0) X(NVFP4)

// kInt8 is no GGUF type: plain signed bytes, whose rows have their scales elsewhere.
#define BT_ENUMERATOR(name) k##name,
enum QType : int { BT_TUNED_TYPES(BT_ENUMERATOR) BT_OTHER_TYPES(BT_ENUMERATOR) kInt8 };
#undef BT_ENUMERATOR

BT_CONST QType kLastTuned = kMXFP4;
BT_FN constexpr bool is_tuned(QType t) { return t <= kLastTuned; }

BT_CONST int kGroupSize = 32;

struct BlockFormat {
  int bytes, groups;
  int codes_at;   // the first byte of the codes, or of what is read in the same steps of 16 bytes
  int top, zero;  // no code is above `top`
  int scales;     // in a group: 1, or 2 where each half has its own
  bool has_min;
};

BT_FN constexpr BlockFormat format_of(QType t) {
  switch (t) {
    case kQ4_0: return {18, 1, 2, 15, 8, 1, false};
    case kQ4_1: return {20, 1, 4, 15, 0, 1, true};
    case kQ5_0: return {22, 1, 6, 31, 16, 1, false};
    case kQ5_1: return {24, 1, 8, 31, 0, 1, true};
    case kQ8_0: return {34, 1, 2, 255, 128, 1, false};
    case kQ2_K: return {84, 8, 0, 3, 0, 2, true};
    case kQ3_K: return {110, 8, 0, 7, 4, 2, false};
    case kQ4_K: return {144, 8, 0, 15, 0, 1, true};
    case kQ5_K: return {176, 8, 0, 31, 0, 1, true};
    case kQ6_K: return {210, 8, 0, 63, 32, 2, false};
    case kIQ4_NL: return {18, 1, 2, 255, 128, 1, false};
    case kIQ4_XS: return {136, 8, 8, 255, 128, 1, false};
    case kMXFP4: return {17, 1, 1, 31, 16, 1, false};
    case kIQ1_S: return {50, 8, 2, 127, 64, 1, false};
    case kIQ1_M: return {56, 8, 0, 127, 64, 2, false};
    case kIQ2_XXS: return {66, 8, 2, 127, 64, 1, false};
    case kIQ2_XS: return {74, 8, 2, 127, 64, 2, false};
    case kIQ2_S: return {82, 8, 2, 127, 64, 2, false};
    case kIQ3_XXS: return {98, 8, 2, 127, 64, 1, false};
    case kIQ3_S: return {110, 8, 2, 127, 64, 1, false};
    case kTQ1_0: return {54, 8, 0, 3, 1, 1, false};
    case kTQ2_0: return {66, 8, 0, 3, 1, 1, false};
    case kNVFP4: return {36, 2, 4, 31, 16, 2, false};
    default: return {32, 1, 0, 255, 128, 1, false};
  }
}

BT_FN constexpr int block_bytes(QType t) { return format_of(t).bytes; }
BT_FN constexpr int block_groups(QType t) { return format_of(t).groups; }
BT_FN constexpr int block_values(QType t) { return block_groups(t) * kGroupSize; }

// A matrix of packed rows.
struct Packed {
  i64 rows, columns;
  i64 stride;  // in bytes
  QType type;
  int alignment;  // every row starts at a multiple of this many bytes, at most 16
};

}  // namespace bt
