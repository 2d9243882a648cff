// From a checked request to kernels.
#include <ATen/Context.h>
#include <ATen/ops/cat.h>

#include <cmath>
#include <mutex>

#include "ops/attention/aten.h"
#include "ops/attention/flash_call.h"
#include "ops/attention/means_gpu.h"
#include "ops/attention/operands.h"
#include "ops/linear/linear_ops.h"

namespace bt {
namespace {

// x weight', in the arithmetic type.
Tensor project(const Tensor& x, const Tensor& weight) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return linear(x.to(arithmetic_type(x)), weight, {}, "none");
}

Tensor both_tables(const Request& r) {
  return at::cat({r.rel_pos_h->to(arithmetic_type(r.q)), r.rel_pos_w->to(arithmetic_type(r.q))});
}

// The entries of the block table that hold keys which a query sees.
void check_pages(const Check& check, const AttentionCall& call) {
  AttentionInputs in = {};
  in.query_bounds = cpu::address<const void>(present(call.query_bounds));
  in.key_bounds = cpu::address<const void>(present(call.key_bounds));
  for (i64 b = 0; b < call.p.batch; ++b) {
    const Head h = head_of(call.p, in, b, 0);
    if (h.queries == 0 || call.p.group == 0) continue;
    const Range seen = visible_keys(call.p, h, 0, int(h.queries) * call.p.group - 1);
    check_entries(check, call.p.pages, *call.r.block_table, b, seen.begin, seen.end);
  }
}

// ATen's kernels take no argument for it, and read torch's setting as they are launched.
class DeterministicLaunches {
 public:
  DeterministicLaunches() { at::globalContext().setDeterministicAlgorithms(true, false); }
  ~DeterministicLaunches() { at::globalContext().setDeterministicAlgorithms(was_on_, warned_only_); }

 private:
  static inline std::mutex mutex_;
  const std::lock_guard<std::mutex> lock_{mutex_};
  const bool was_on_ = at::globalContext().deterministicAlgorithms();
  const bool warned_only_ = at::globalContext().deterministicAlgorithmsWarnOnly();
};

// Where the kernels sum the bias's gradient. Rows that would race for an element get one each, to be added up later.
Tensor bias_sums(const Check& check, const AttentionCall& call) {
  const AttentionParams& p = call.p;
  Shape shape = {p.batch, call.r.q.size(2), p.queries, call.bias->size(-1)};
  if (p.grid_w > 0)
    return allocate(call.r.q, with_last(call.r.q, shape[3]), arithmetic_type(call.r.q)).zero_().transpose(1, 2);
  const auto broadcasts = [&](i64 d) { return d < -call.bias->dim() || call.bias->size(d) == 1; };
  if (check.on_cpu() && broadcasts(-2)) {
    shape[2] = 1;
  } else if (check.on_cpu() || !at::globalContext().deterministicAlgorithms()) {
    for (i64 d = 0; d < 3; ++d) shape[d] = broadcasts(d - 4) ? 1 : shape[d];
  }
  return allocate(call.r.q, shape, arithmetic_type(call.r.q)).zero_();
}

Tensor row_means(const Check& check, const AttentionCall& call, const TensorOperand& grad, const Tensor& grad_lse,
                 const Results& saved) {
  const TensorOperand out = call.as_operand(saved.out.contiguous());
  const TensorOperand remainder =
      saved.remainder.defined() ? call.as_operand(saved.remainder.contiguous()) : TensorOperand{};
  const Tensor means = allocate(out.tensor, leading_shape(out.tensor), arithmetic_type(out.tensor));
  RowMeansParams p = {means.numel(), out.tensor.size(1), out.tensor.size(2),     out.tensor.size(3),
                      grad.operand,  out.operand,        describe_lse(grad_lse), saved.remainder.defined()};
  if (p.remainder) p.out.vectorizable &= remainder.operand.vectorizable;
  if (check.on_cpu()) {
    cpu::launch(cpu::row_means, p, grad, grad_lse, out, remainder, means);
  } else {
    gpu::launch<gpu::RowMeans>(gpu::row_blocks(p.rows, p.width), p, grad, grad_lse, out, remainder, means);
  }
  return means;
}

void sink_gradient(const Check& check, const Tensor& sinks, const BackwardInputs& in, const Tensor& to) {
  const SinkGradientParams p = {in.means.numel() / sinks.numel(), sinks.numel(), describe(sinks)};
  if (check.on_cpu()) return cpu::launch(cpu::sink_gradient, p, sinks, in.statistics, in.means, to);
  gpu::launch<gpu::SinkGradient>(p.heads, p, sinks, in.statistics, in.means, to);
}

// Of a bias that is the same for all of a row's keys. It moves only the log-sum-exp, and the keys' share beside the
// sink.
void row_bias_gradient(const Request& r, const BackwardInputs& in, const Tensor& grad_lse, const Tensor& to) {
  if (to.numel() == 0 || (!given(r.sinks) && !grad_lse.defined())) return void(to.zero_());
  const Tensor max_score = in.statistics.select(3, 0), inverse_total = in.statistics.select(3, 1);
  const Tensor rows = allocate(in.means).zero_();
  if (given(r.sinks)) rows.add_(r.sinks->sub(max_score).exp_().mul_(inverse_total).mul_(in.means));
  if (grad_lse.defined()) rows.add_(grad_lse.transpose(1, 2));
  to.copy_(rows.masked_fill_(inverse_total.eq(0), 0).transpose(1, 2).unsqueeze(3).sum_to_size(to.sizes()));
}

// Returns q's gradient, in the arithmetic type.
Tensor attend_backward_on_cpu(const AttentionCall& call, const BackwardInputs& in, const Gradients& to,
                              const Tensor& bias_sums) {
  const Tensor grad_q = (to.q.element_size() == 2 ? allocate(to.q, to.q.sym_sizes(), at::kFloat) : to.q).zero_();
  const AttentionGradientParams g = {call.p,
                                     in.grad.operand,
                                     call.as_operand(grad_q).operand,
                                     call.as_operand(to.k).operand,
                                     call.as_operand(to.v).operand,
                                     describe_scores(bias_sums)};
  call.on_cpu(cpu::attend_backward, g, in.statistics, in.grad, in.means, grad_q, to.k, to.v, bias_sums);
  return grad_q;
}

// The relative-position terms are q tables^T. This passes their gradient on to q and to the tables.
void rel_pos_backward(const Request& r, const Tensor& grad_terms, const Tensor& grad_q, const Gradients& to) {
  // The softmax takes no notice of a term that all keys share.
  if (r.grid_h == 1) grad_terms.select(3, 0).zero_();
  if (r.grid_w == 1) grad_terms.select(3, -1).zero_();
  grad_q.add_(project(grad_terms, both_tables(r).t()));
  if (!to.rel_pos_h.defined()) return;
  const Tensor grad_tables = project(grad_terms.flatten(0, 2).t(), r.q.flatten(0, 2).t());
  to.rel_pos_h.copy_(grad_tables.slice(0, 0, 2 * r.grid_h - 1));
  to.rel_pos_w.copy_(grad_tables.slice(0, 2 * r.grid_h - 1));
}

void zero(std::initializer_list<Tensor> tensors) {
  for (const Tensor& t : tensors) {
    if (t.defined()) t.zero_();
  }
}

}  // namespace

Operand describe_scores(const OptionalTensor& t) {
  if (!given(t)) return {};
  const auto stride = [&](i64 d) { return d >= -t->dim() && t->size(d) != 1 ? t->stride(d) : 0; };
  return {{stride(-4), stride(-3), stride(-2)}, stride(-1), dtype_of(*t), 0};
}

AttentionCall::AttentionCall(const Check& check, const Request& request) : r(request) {
  p.batch = q.tensor.size(0);
  p.queries = q.tensor.size(1);
  p.pages = describe_pages(r.block_table, k.tensor);
  p.keys = k.tensor.size(1) * (is_paged(p.pages) ? r.block_table->size(1) : 1);
  p.kv_heads = int(r.k.size(-2));
  p.group = int(r.q.size(-2) / r.k.size(-2));
  p.head_size = int(r.q.size(-1));
  p.value_size = int(r.v.size(-1));
  check.that(p.queries * r.q.size(-2) < INT32_MAX / 2, "q", "must have under 2^30 rows in a sequence, got shape ",
             r.q.sym_sizes());
  p.q = q.operand;
  p.k = k.operand;
  p.v = v.operand;
  p.key_bounds = {p.keys, 0, kAbsent};
  p.dropout_pitch = round_up(p.keys, 4);
  p.splits = 1;
  p.max_splits = int(r.max_splits > 0 ? min<i64>(r.max_splits, INT32_MAX) : INT32_MAX);

  if (!check.on_cpu()) {
    check.that(p.keys < INT32_MAX / 2, given(r.lengths) ? "k_cache" : "k", "must have under 2^30 keys on a GPU, got ",
               p.keys);
  }

  const auto limit = [](i64 window, i64 enough) { return window < 0 || window >= enough ? kNoLimit : window; };
  p.left = limit(r.window_left, p.keys);
  p.right = limit(r.causal ? 0 : r.window_right, p.queries);
  p.scale = real(r.scale.value_or(1 / std::sqrt(double(p.head_size))));
  p.softcap = real(r.softcap);
  p.dropout_bits = u32(std::ceil(r.dropout_p * 0x1p24));
  p.kept_factor = real(r.dropout_p < 1 ? 1 / (1 - r.dropout_p) : 0);
  if (p.dropout_bits > 0) rng = r.rng->contiguous();
  p.mask = given(r.lengths) ? describe(r.mask) : describe_scores(r.mask);
  p.slopes = describe(r.alibi_slopes);
  p.sinks = describe(r.sinks);

  if (r.packed()) {
    query_bounds = *r.cu_seqlens_q;
    p.query_bounds = PerSequenceTensor(query_bounds).counts;
    p.packed = true;
    p.packed_queries = p.queries;
    p.batch = query_bounds.size(0) - 1;
    const Extent queries = extent_of(check, "cu_seqlens_q", "q", query_bounds, r.max_seqlen_q.expect_int(), p.queries);
    p.queries = queries.longest;
    writes_all_queries = queries.covers_all;
  }
  if (given(r.lengths)) {
    if (const auto bad = check.first_out_of_range(*r.lengths, 0, p.keys))
      check.fail("lengths", "must fit in the cache, got ", *bad, " with a capacity of ", p.keys);
    const PerSequenceTensor lengths(*r.lengths);
    key_bounds = lengths.tensor;
    p.key_bounds = lengths.counts;
    p.cached = true;
    if (is_paged(p.pages) && check.on_cpu()) check_pages(check, *this);
  } else if (r.packed()) {
    key_bounds = *r.cu_seqlens_k;
    p.key_bounds = PerSequenceTensor(key_bounds).counts;
    p.packed_keys = p.keys;
    const i64 max_keys = r.max_seqlen_k.expect_int();
    const Extent keys = extent_of(check, "cu_seqlens_k", "k", key_bounds, max_keys, p.keys);
    p.dropout_pitch = round_up(min(max_keys, p.keys), 4);
    p.keys = keys.longest;
    writes_all_keys = keys.covers_all;
  } else if (r.on_grid()) {
    bias = project(r.q, both_tables(r)).transpose(1, 2);
    p.grid_h = int(r.grid_h);
    p.grid_w = int(r.grid_w);
  }
  p.bias = describe_scores(bias);
}

void attend(const Check& check, const Request& r, Results& to) {
  const Tensor &out = to.out, &statistics = to.statistics, &remainder = to.remainder;
  AttentionCall call(check, r);
  AttentionParams& p = call.p;
  if (out.numel() == 0) return zero({statistics, remainder});
  p.out = call.as_operand(out).operand;
  p.lse = describe_lse(to.lse);
  p.statistics = statistics.defined();
  p.remainder = remainder.defined();
  const bool one_mask = p.mask.stride[1] == 0 && p.mask.stride[2] == 0;
  p.decodes = one_mask && !p.statistics && p.dropout_bits == 0 && p.grid_w == 0;
  const bool all_have_few_rows = p.decodes && has_few_rows(p, p.queries);

  if (p.packed || !all_have_few_rows) {
    if (const AtenKernel kernel = choose_aten_kernel(check, r, p, {statistics.defined()}); kernel != AtenKernel::none)
      return attend_by_aten(kernel, r, p, to);
  }
  if (!call.writes_all_queries) {
    zero({out, statistics, remainder});
    if (to.lse.defined()) to.lse.fill_(-math::infinity());
  }
  if (!check.on_cpu()) return attend_on_gpu(call, to);
  if (all_have_few_rows || (p.decodes && p.packed)) call.on_cpu(cpu::attend_split, p, out, to.lse);
  if (!all_have_few_rows) call.on_cpu(cpu::attend_tiled, p, out, to.lse, statistics, remainder);
}

void attend_backward(const Check& check, const Request& r, const Results& grad, const Results& saved, Gradients& to) {
  AttentionCall call(check, r);
  if (saved.out.numel() == 0) return zero({to.q, to.k, to.v, to.bias, to.rel_pos_h, to.rel_pos_w, to.sinks});
  std::optional<DeterministicLaunches> deterministic;
  if (r.deterministic && !check.on_cpu()) deterministic.emplace();
  const bool bias_counts = to.bias_varies();
  if (!grad.lse.defined()) {  // which ATen's kernels do not take
    if (const AtenKernel kernel = choose_aten_kernel(check, r, call.p, {true, bias_counts}); kernel != AtenKernel::none)
      return attend_backward_by_aten(kernel, r, call.p, grad.out, saved, to);
  }

  BackwardInputs in = {call.as_operand(grad.out), saved.statistics.contiguous(), {}};
  in.means = row_means(check, call, in.grad, grad.lse, saved);
  if (to.sinks.defined()) sink_gradient(check, *r.sinks, in, to.sinks);
  if (!call.writes_all_keys) zero({to.k, to.v});
  const Tensor grad_bias = bias_counts || r.on_grid() ? bias_sums(check, call) : Tensor();
  const Tensor grad_q = check.on_cpu() ? attend_backward_on_cpu(call, in, to, grad_bias)
                                       : attend_backward_on_gpu(call, in, to, grad_bias);
  if (r.on_grid()) rel_pos_backward(r, grad_bias.transpose(1, 2), grad_q, to);
  if (!grad_q.is_same(to.q)) to.q.copy_(grad_q);
  if (to.bias.defined()) {
    if (bias_counts) {
      to.bias.copy_(grad_bias.sum_to_size(to.bias.sizes()));
    } else {
      row_bias_gradient(r, in, grad.lse, to.bias);
    }
  }
}

}  // namespace bt
