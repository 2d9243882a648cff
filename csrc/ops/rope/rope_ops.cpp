#include <algorithm>
#include <cmath>

#include "host/library.h"
#include "ops/rope/rope_gpu.h"

namespace bt {
namespace {

constexpr const char* kForm = "[B, L, H, D]";

RopeParams params(const TensorOperand& x, const Tensor& y, i64 pairs, bool interleaved, bool inverse) {
  return {y.size(0), y.size(1), y.size(2), y.size(3), pairs, x.operand, describe(y), interleaved, inverse};
}

bool fits_batch(const SymInt& size, const Tensor& x) { return holds(size.sym_eq(1) | size.sym_eq(x.sym_size(0))); }
bool fits_pairs(const Tensor& cos, const Tensor& x) { return holds((2 * cos.sym_size(-1)).sym_le(x.sym_size(3))); }

void check_sin(const Check& check, const Tensor& sin, const Tensor& cos) {
  check.floating("sin", sin);
  check.shape("sin", sin, cos.sym_sizes());
}

// As [B, L, H, R/2].
Operand describe_table(const Tensor& table, bool batched) {
  Operand operand = describe(table);
  if (!batched) std::rotate(operand.stride, operand.stride + 2, operand.stride + 3);
  return operand;
}

template <bool kPerHead>
Tensor rope_apply(const Tensor& x, const Tensor& cos, const Tensor& sin, bool interleaved, bool inverse) {
  const Check check(kPerHead ? "rope_apply_perhead" : "rope_apply", "x", x);
  check.rank("x", x, 4, kForm);
  check.floating("cos", cos);
  const bool batched = cos.dim() == 3 + kPerHead;
  const bool fits = (batched ? fits_batch(cos.sym_size(0), x) : cos.dim() == 2 + kPerHead) &&
                    holds(cos.sym_size(batched).sym_eq(x.sym_size(1))) &&
                    (!kPerHead || holds(cos.sym_size(-2).sym_eq(x.sym_size(2)))) && fits_pairs(cos, x);
  check.that(fits, "cos", kPerHead ? "must be [L, H, R/2] or [B, L, H, R/2]" : "must be [L, R/2] or [B, L, R/2]",
             ", with R at most D, for x of shape ", x.sym_sizes(), ", got shape ", cos.sym_sizes());
  check_sin(check, sin, cos);
  const Tensor y = allocate(x);
  if (check.fake() || y.numel() == 0) return y;

  const TensorOperand heads = with_unit_step(x);
  const RopeTablesParams p = {params(heads, y, cos.size(-1), interleaved, inverse), describe_table(cos, batched),
                              describe_table(sin, batched)};
  if (check.on_cpu()) {
    cpu::launch(cpu::rope_tables, p, heads, cos, sin, y);
  } else {
    gpu::launch<gpu::Rope>(gpu::rope_blocks(p.base, gpu::Rope::heads(p), gpu::rope_columns(p.base)), p, heads, cos, sin,
                           y);
  }
  return y;
}

void check_sections(const Check& check, at::IntArrayRef sections, const SymInt& pairs, bool cycle_axes) {
  const bool counts = std::ranges::all_of(sections, [](i64 count) { return count >= 0 && count <= INT32_MAX; });
  if (!counts || sections.size() != 3)
    check.fail("sections", "must be three counts of pairs, got ", std::string_view(c10::str(sections)));
  // Cycling gives axis 0 every pair that the others leave, as transformers does.
  check.that(cycle_axes || holds(pairs.sym_eq(sections[0] + sections[1] + sections[2])), "sections",
             "must add up to the tables' ", pairs, " pairs, got ", c10::fromIntArrayRefKnownNonNegative(sections));
}

Tensor rope_apply_mrope(const Tensor& x, const Tensor& cos, const Tensor& sin, const Tensor& positions,
                        at::IntArrayRef sections, bool interleaved, bool cycle_axes, bool inverse) {
  const Check check("rope_apply_mrope", "x", x);
  check.rank("x", x, 4, kForm);
  check.floating("cos", cos);
  check.that(cos.dim() == 2 && fits_pairs(cos, x), "cos", "must be [positions, R/2], with R at most D, for x of shape ",
             x.sym_sizes(), ", got shape ", cos.sym_sizes());
  check_sin(check, sin, cos);
  check.indices("positions", positions);
  const bool fits = positions.dim() == 3 && holds(positions.sym_size(0).sym_eq(3)) &&
                    fits_batch(positions.sym_size(1), x) && holds(positions.sym_size(2).sym_eq(x.sym_size(1)));
  check.that(fits, "positions", "must be [3, B, L] for x of shape ", x.sym_sizes(), ", got shape ",
             positions.sym_sizes());
  check_sections(check, sections, cos.sym_size(1), cycle_axes);
  const Tensor y = allocate(x);
  if (check.fake() || y.numel() == 0) return y;

  check.row_indices("positions", positions, cos.size(0));
  const TensorOperand heads = with_unit_step(x);
  const RopeAxesParams p = {params(heads, y, cos.size(1), interleaved, inverse),
                            describe(cos),
                            describe(sin),
                            describe(positions),
                            cos.size(0),
                            {int(sections[0]), int(sections[1]), int(sections[2])},
                            cycle_axes};
  if (check.on_cpu()) {
    cpu::launch(cpu::rope_axes, p, heads, cos, sin, positions, y);
  } else {
    const i64 blocks = gpu::rope_blocks(p.base, gpu::heads_per_thread(p.base), gpu::rope_columns(p.base));
    gpu::launch<gpu::RopeAxes>(blocks, p, heads, cos, sin, positions, y);
  }
  return y;
}

Tensor rope(const Tensor& x, const OptionalTensor& offset, double theta, bool interleaved, bool inverse) {
  const Check check("rope", "x", x);
  check.rank("x", x, 4, kForm);
  check.that((x.sym_size(3) % 2).sym_eq(0), "x", "must have heads of an even size, got shape ", x.sym_sizes());
  if (given(offset)) check.per_sequence("offset", *offset, x.sym_size(0));
  check.that(theta > 0 && std::isnormal(theta), "theta", "must be finite and positive, got ", theta);
  const Tensor y = allocate(x);
  if (check.fake() || y.numel() == 0) return y;

  const TensorOperand heads = with_unit_step(x);
  const PerSequenceTensor offsets = given(offset) ? PerSequenceTensor(*offset) : PerSequenceTensor();
  const i64 pairs = x.size(3) / 2;
  const double ratio = std::pow(theta, -1 / double(pairs));
  const RopeComputedParams p = {params(heads, y, pairs, interleaved, inverse), offsets.counts, real(ratio)};
  if (check.on_cpu()) {
    cpu::launch(cpu::rope_computed, p, heads, offsets, y);
    return y;
  }
  for (i64 first = 0; first < pairs; first += gpu::kRopeSlice) {
    gpu::RopeSliceParams slice = {p, first, min<i64>(gpu::kRopeSlice, pairs - first), {}};
    fill_frequencies(ratio, first, slice.count, slice.frequencies);
    gpu::launch<gpu::RopeComputed>(gpu::rope_blocks(p.base, gpu::heads_per_thread(p.base), slice.count), slice, heads,
                                   offsets, y);
  }
  return y;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "rope_apply(Tensor x, Tensor cos, Tensor sin, bool interleaved=False, bool inverse=False) -> Tensor",
         rope_apply<false>);
  define(m,
         "rope_apply_perhead(Tensor x, Tensor cos, Tensor sin, bool interleaved=False, bool inverse=False) -> Tensor",
         rope_apply<true>);
  define(m,
         "rope_apply_mrope(Tensor x, Tensor cos, Tensor sin, Tensor positions, int[] sections, bool interleaved=False, "
         "bool cycle_axes=False, bool inverse=False) -> Tensor",
         rope_apply_mrope);
  define(
      m,
      "rope(Tensor x, Tensor? offset=None, float theta=10000., bool interleaved=False, bool inverse=False) -> Tensor",
      rope);
}

}  // namespace bt
