#include <algorithm>
#include <limits>

#include "cpu/threads.h"
#include "host/library.h"
#include "ops/random/sampling_gpu.h"

namespace bt {
namespace {

// Each pass over the row is a launch, in which every part of the row has a block.
void sample_in_parts(const SampleParams& p, const TensorOperand& logits, const Tensor& rng, const Tensor& tokens) {
  using gpu::SamplePass;
  std::vector<SamplePass> passes = {{gpu::kFindBest, 0}};
  const auto add_filter = [&](gpu::SampleGoal goal) {
    for (int shift = gpu::kFirstShift; shift >= 0; shift -= 8) passes.push_back({goal, shift});
  };
  if (p.top_k > 1) {
    if (p.top_k < p.width) add_filter(gpu::kCutTopK);
    if (p.top_p >> 32 == 0) add_filter(gpu::kCutTopP);
    passes.push_back({gpu::kWeighSurvivors, 0});
  }
  passes.push_back({gpu::kDrawToken, 0});

  constexpr i64 kMaxParts = 32;
  const i64 part_width = round_up(ceil_div(p.width, kMaxParts), gpu::kSampleThreads * gpu::kPack);
  gpu::SampleInPartsParams s = {p, ceil_div(p.width, part_width), part_width, {}, {}};
  Tensor before = allocate(tokens, {p.rows, s.parts, gpu::kSampleRecord}), after = allocate(before);
  for (const SamplePass& pass : passes) {
    s.previous = std::exchange(s.current, pass);
    const i64 blocks = pass.goal == gpu::kDrawToken ? p.rows : p.rows * s.parts;
    gpu::launch<gpu::SampleInParts>(blocks, s, logits, rng, before, after, tokens);
    std::swap(before, after);
  }
}

Tensor sample_logits(const Tensor& logits, const Tensor& rng, double temperature, int64_t top_k, double top_p,
                     double min_p) {
  const Check check("sample_logits", "logits", logits);
  check.float32_or_half("logits", logits.scalar_type());
  check.has_last_dim("logits", logits);
  check.that(logits.sym_size(-1).sym_ge(1), "logits", "must have at least one token, got shape ", logits.sym_sizes());
  check.rng(rng);
  check.at_least("temperature", temperature, 0);
  check.that(top_k >= 0, "top_k", "must not be negative, got ", top_k);
  check.probability("top_p", top_p);
  check.probability("min_p", min_p);
  const Tensor tokens = allocate(logits, leading_shape(logits), at::kLong);
  if (check.fake()) return tokens;

  const i64 width = logits.size(-1);
  check.that(width <= kMaxTokens, "logits", "must have at most ", kMaxTokens, " tokens, got ", width);
  const TensorOperand rows = as_rows(logits);
  using Float = std::numeric_limits<float>;
  const SampleParams p = {.rows = tokens.numel(),
                          .width = width,
                          .top_k = temperature == 0 ? 1
                                   : top_k == 0     ? width
                                                    : min(top_k, width),
                          .rng_step = rng.stride(0),
                          .top_p = u64(top_p * 0x1p32),
                          .logits = rows.operand,
                          .inverse_temperature = float(std::clamp<double>(1 / temperature, Float::min(), Float::max())),
                          .min_p = float(min_p)};
  if (!check.on_cpu()) {
    if (gpu::is_worth_splitting(p.rows, width)) {
      sample_in_parts(p, rows, rng, tokens);
    } else {
      gpu::launch<gpu::Sample>(p.rows, p, rows, rng, tokens);
    }
    return tokens;
  }
  const cpu::FlushSubnormals flush;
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
