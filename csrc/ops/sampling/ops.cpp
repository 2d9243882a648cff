#include <algorithm>
#include <cfloat>

#include "core/library.h"
#include "ops/sampling/sample_gpu.h"

namespace bt {
namespace {

Tensor sample_logits(const Tensor& logits, const Tensor& rng, double temperature, int64_t top_k, double top_p,
                     double min_p) {
  const Check check("sample_logits", "logits", logits);
  check.narrow("logits", logits.scalar_type());
  check.has_rows("logits", logits);
  check.that(logits.sym_size(-1).sym_ge(1), "logits", "must have at least one token, got shape ", logits.sym_sizes());
  check.rng(rng);
  check.at_least("temperature", temperature, 0);
  check.that(top_k >= 0, "top_k", "must not be negative, got ", top_k);
  check.fraction("top_p", top_p);
  check.fraction("min_p", min_p);
  const Tensor tokens = allocate(logits, leading_shape(logits), at::kLong);
  if (check.fake()) return tokens;

  const i64 width = logits.size(-1);
  check.that(width <= kMostTokens, "logits", "must have at most ", kMostTokens, " tokens, got ", width);
  const Laid rows = as_rows(logits);
  const SampleParams p = {.rows = tokens.numel(),
                          .width = width,
                          .top_k = temperature == 0 ? 1
                                   : top_k == 0     ? width
                                                    : lesser(top_k, width),
                          .rng_step = rng.stride(0),
                          .top_p = u64(top_p * 0x1p32),
                          .logits = rows.operand,
                          .inverse_temperature = float(std::clamp<double>(1 / temperature, FLT_MIN, FLT_MAX)),
                          .min_p = float(min_p)};
  if (!check.on_cpu()) {
    gpu::launch<gpu::Sample>(p.rows, p, rows, rng, tokens);
    return tokens;
  }
  cpu::launch(cpu::sample, p, rows, rng, tokens);
  const i64* drawn = tokens.const_data_ptr<i64>();
  for (i64 row = 0; row < p.rows; ++row) {
    check.that(drawn[row] != kRowHasNaN, "logits", "must not hold NaN, got one in row ", row);
    check.that(drawn[row] != kRowHasNoToken, "logits", "must have a token above -inf, got none in row ", row);
  }
  return tokens;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "sample_logits(Tensor logits, Tensor rng, float temperature=1., int top_k=0, float top_p=1., float "
         "min_p=0.) -> Tensor",
         sample_logits);
}

}  // namespace bt
