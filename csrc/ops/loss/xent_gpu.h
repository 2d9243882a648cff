#pragma once
#include "gpu/dense.h"
#include "gpu/element.h"

namespace bt {
namespace gpu {

struct ClassParams {
  i64 count, classes, ignored;
  DType dtype;
};

// Reports a target that is no class. The loss's kernel only compares targets with positions, so none does harm.
struct CheckClasses {
  typedef ClassParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = kFlatThreads;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params& p, BT_GLOBAL const void* targets) {
    const i64 i = at.block * kThreads + at.rank;
    if (i >= p.count) return;
    const i64 target = read_index(targets, p.dtype, i);
    if (target != p.ignored && (target < 0 || target >= p.classes))
      report(at, "brotensor::softmax_xent: target must be a class or ignore_index, got ", target);
  }
};

struct XentOfClassesParams {
  i64 rows, classes, ignored;
  Operand logits;
  DType target_dtype;
  int keep;
};

// Xent<kOnlyClasses> in one read, by the online softmax. An ignored row is not read at all.
template <typename T>
struct XentOfClasses {
  typedef XentOfClassesParams Params;
  typedef RowShared Shared;
  BT_CONST int kThreads = kRowThreads, kResidentBlocks = 4;

  struct Running {
    float max_logit, z;  // the maximum is finite, so that a logit of -inf has a weight of 0
  };

  template <int kCount>
  static BT_FN void add(BT_LOCAL Running& own, BT_LOCAL const Pack* logits) {
    float top = own.max_logit;
    BT_UNROLL
    for (int i = 0; i < kCount * kPack; ++i) top = max_number(top, logits[i / kPack].v[i % kPack]);
    float z = 0.0f;
    BT_UNROLL
    for (int i = 0; i < kCount * kPack; ++i) z += quick_exp(logits[i / kPack].v[i % kPack] - top);
    own = {top, math::fma(own.z, quick_exp(own.max_logit - top), z)};
  }

  // `statistics` is [4, rows]: Xent's results after the loss.
  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const void* logits,
                        BT_GLOBAL const void* targets, BT_GLOBAL float* loss, BT_GLOBAL float* statistics) {
    const Row row = row_of(at, p.rows, p.classes);
    const i64 target = row.index < p.rows ? read_index(targets, p.target_dtype, row.index) : p.ignored;
    const i64 start = offset(p.logits, row.index);
    const int width = target == p.ignored ? 0 : int(p.classes);
    const bool aligned = is_wide(span_of<T>(p.logits, start, 0, kPack));

    Running own = {kLowestFloat, 0.0f};
    int column = row.first;
    for (; column + (kHeldPacks - 1) * row.jump + kPack <= width; column += kHeldPacks * row.jump) {
      RawPack raw[kHeldPacks];
      BT_GLOBAL const T* from = (BT_GLOBAL const T*)logits + start + column;
      if (aligned) {
        BT_UNROLL
        for (int n = 0; n < kHeldPacks; ++n) raw[n] = load_dense(from + n * row.jump);
      } else {
        BT_UNROLL
        for (int n = 0; n < kHeldPacks; ++n)
          raw[n] = load_raw(from, Span{n * row.jump, 1, kPack, DTypeOf<T>::value, 0});
      }
      Pack packs[kHeldPacks];
      BT_UNROLL
      for (int n = 0; n < kHeldPacks; ++n) packs[n] = unpack(raw[n], DTypeOf<T>::value);
      add<kHeldPacks>(own, packs);
    }
    for (; column < width; column += row.jump) {
      Pack pack = load(logits, span_of<T>(p.logits, start, column, width));
      BT_UNROLL
      for (int i = 0; i < kPack; ++i) pack.v[i] = column + i < width ? pack.v[i] : -math::infinity();
      add<1>(own, &pack);
    }

    const float shift = reduce_row<MaxNumber>(at, shared, row, own.max_logit);
    const float z = reduce_row<Sum>(at, shared, row, own.z * quick_exp(own.max_logit - shift));
    if (!row.leader) return;
    const bool counts = z != 0.0f && target >= 0 && target < p.classes;
    loss[row.index] = counts ? math::log(z) - (read_stored<float, T>(logits, start + target) - shift) : 0.0f;
    if (!p.keep) return;
    const float results[4] = {counts ? shift : 0.0f, z, float(counts), 0.0f};
    BT_UNROLL
    for (int i = 0; i < 4; ++i) statistics[i * p.rows + row.index] = results[i];
  }
};

BT_KERNEL(XentOfClasses<float>)
BT_KERNEL(XentOfClasses<f16>)
BT_KERNEL(XentOfClasses<bf16>)
BT_KERNEL(CheckClasses)

}  // namespace gpu
}  // namespace bt
