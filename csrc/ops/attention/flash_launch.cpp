// From a checked request to kernels.
#include <ATen/Context.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <cmath>
#include <mutex>

#include "cpu/threads.h"
#include "ops/attention/aten.h"
#include "ops/attention/flash_backward_gpu.h"
#include "ops/attention/flash_split_gpu.h"
#include "ops/attention/flash_tiled_gpu.h"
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

// A tensor that broadcasts to [B, H, Lq, Lk].
Operand describe_scores(const OptionalTensor& t) {
  if (!given(t)) return {};
  const auto stride = [&](i64 d) { return d >= -t->dim() && t->size(d) != 1 ? t->stride(d) : 0; };
  return {{stride(-4), stride(-3), stride(-2)}, stride(-1), dtype_of(*t), 0};
}

// The offsets of packed sequences, as far as the host can see them. A GPU kernel checks its own.
struct Extent {
  i64 longest;
  bool covers_all = false;
};

Extent extent_of(const Check& check, const char* side, const Tensor& offsets, i64 maximum, i64 total) {
  if (!check.on_cpu()) return {min(maximum, total)};
  const auto at = [&](i64 i) { return read_index(offsets.const_data_ptr(), dtype_of(offsets), i * offsets.stride(0)); };
  const std::string name = std::string("cu_seqlens_") + side;
  i64 longest = 0;
  for (i64 i = 0; i < offsets.size(0); ++i) {
    check.that(at(i) >= 0 && at(i) <= total, name.c_str(), "must stay within the ", total, " rows of ", side, ", got ",
               at(i));
    if (i == 0) continue;
    check.that(at(i) >= at(i - 1), name.c_str(), "must not decrease, got ", at(i), " after ", at(i - 1));
    check.that(at(i) - at(i - 1) <= maximum, name.c_str(), "must rise by at most max_seqlen_", side, ", ", maximum,
               ", got ", at(i), " after ", at(i - 1));
    longest = max(longest, at(i) - at(i - 1));
  }
  return {longest, at(0) == 0 && at(offsets.size(0) - 1) == total};
}

// What every kernel is given first.
struct Call {
  Call(const Check& check, const Request& r);

  // Packed operands get a batch of 1.
  TensorOperand as_operand(const Tensor& t) const { return with_unit_step(r.packed() ? t.unsqueeze(0) : t); }

  template <typename Kernel, typename Params, typename... Tensors>
  void on_cpu(const Kernel& kernel, const Params& params, const Tensors&... more) const {
    const cpu::FlushSubnormals flush;
    cpu::launch(kernel, params, q, k, v, query_bounds, key_bounds, r.mask, bias, r.alibi_slopes, rng, more...);
  }

  template <typename Kernel, typename... Tensors>
  void on_gpu(Kernel, i64 blocks, const typename Kernel::Params& params, const Tensors&... more) const {
    gpu::launch<Kernel>(blocks, params, q, k, v, query_bounds, key_bounds, r.mask, bias, r.alibi_slopes, rng, more...);
  }

  const Request& r;
  const TensorOperand q = as_operand(r.q), k = as_operand(r.k), v = as_operand(r.v);
  Tensor query_bounds, key_bounds, rng;
  OptionalTensor bias = r.bias;
  AttentionParams p = {};
  bool writes_all_queries = true, writes_all_keys = true;
};

Call::Call(const Check& check, const Request& request) : r(request) {
  p.batch = q.tensor.size(0);
  p.queries = q.tensor.size(1);
  p.keys = k.tensor.size(1);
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

  if (given(r.lengths)) {
    if (const auto bad = check.first_out_of_range(*r.lengths, 0, p.keys))
      check.fail("lengths", "must fit in the cache, got ", *bad, " with a capacity of ", p.keys);
    const PerSequenceTensor lengths(*r.lengths);
    key_bounds = lengths.tensor;
    p.key_bounds = lengths.counts;
  } else if (r.packed()) {
    query_bounds = *r.cu_seqlens_q;
    key_bounds = *r.cu_seqlens_k;
    p.query_bounds = PerSequenceTensor(query_bounds).counts;
    p.key_bounds = PerSequenceTensor(key_bounds).counts;
    p.packed = true;
    p.packed_queries = p.queries;
    p.packed_keys = p.keys;
    p.batch = query_bounds.size(0) - 1;
    const i64 max_keys = r.max_seqlen_k.expect_int();
    const Extent queries = extent_of(check, "q", query_bounds, r.max_seqlen_q.expect_int(), p.queries);
    const Extent keys = extent_of(check, "k", key_bounds, max_keys, p.keys);
    p.dropout_pitch = round_up(min(max_keys, p.keys), 4);
    p.queries = queries.longest;
    writes_all_queries = queries.covers_all;
    p.keys = keys.longest;
    writes_all_keys = keys.covers_all;
  } else if (r.on_grid()) {
    bias = project(r.q, both_tables(r)).transpose(1, 2);
    p.grid_h = int(r.grid_h);
    p.grid_w = int(r.grid_w);
  }
  p.bias = describe_scores(bias);
}

// Whether the time goes into reading K and V, not into arithmetic, and the kernels for that can take the call.
bool suits_split(const AttentionParams& p) {
  const bool one_mask = p.mask.stride[1] == 0 && p.mask.stride[2] == 0;
  return (p.queries == 1 || p.queries * p.group < 16) && one_mask && !p.statistics && !p.packed &&
         p.dropout_bits == 0 && p.grid_w == 0;
}

// Launches a kernel that has `blocks` for each split of the keys, and merges what the splits leave.
void attend_in_splits(const Call& call, i64 blocks, const Tensor& out, const auto& launch) {
  // Enough blocks to fill a large GPU several times, but each with enough keys to be worth starting.
  constexpr i64 kBlocks = 512, kMinKeys = 256, kMaxSplits = 64;
  AttentionParams p = call.p;
  const i64 keys = min(p.keys, p.left + p.queries);
  p.splits = int(std::clamp<i64>(min(ceil_div(kBlocks, blocks), ceil_div(keys, kMinKeys)), 1, kMaxSplits));
  const Tensor states = p.splits > 1 ? allocate(out, {gpu::state_offset(p, p.batch, 0, 0, 0)}, at::kFloat) : Tensor();
  launch(p, states);
  if (p.splits > 1) gpu::launch<gpu::MergeSplits>(gpu::MergeSplits::blocks(p), p, states, out);
}

void attend_split_on_gpu(const Call& call, const Tensor& out) {
  const i64 rows = call.p.queries * call.p.group, blocks = call.p.batch * call.p.kv_heads * ceil_div(rows, 4);
  attend_in_splits(call, blocks, out, [&](const AttentionParams& p, const Tensor& states) {
    const auto launch = [&](auto kernel) { call.on_gpu(kernel, blocks * p.splits, p, out, states); };
    gpu::with_storage_type(p.k.dtype, [&]<typename T>(T) {
      if (rows == 1) {
        launch(gpu::AttendSplit<T, 1>{});
      } else {
        launch(gpu::AttendSplit<T, 4>{});
      }
    });
  });
}

template <typename Kernel>
void attend_tiled_on_gpu(const Call& call, const Results& to) {
  const auto launch = [&](AttentionParams p, const Tensor& states) {
    if (states.defined()) p.out = describe(states);
    call.on_gpu(Kernel{}, Kernel::blocks(p), p, states.defined() ? states : to.out, to.statistics, to.remainder);
  };
  const AttentionParams& p = call.p;
  if (p.statistics || p.packed || p.queries * p.group > kMaxRowsToSplit) return launch(p, Tensor());
  attend_in_splits(call, Kernel::blocks(p), to.out, launch);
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
Tensor bias_sums(const Check& check, const Call& call) {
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

void attend(const Check& check, const Request& r, Results& to) {
  const Tensor &out = to.out, &statistics = to.statistics, &remainder = to.remainder;
  Call call(check, r);
  AttentionParams& p = call.p;
  if (out.numel() == 0) return zero({statistics, remainder});
  p.out = call.as_operand(out).operand;
  p.statistics = statistics.defined();
  p.remainder = remainder.defined();

  if (suits_split(p)) return check.on_cpu() ? call.on_cpu(cpu::attend_split, p, out) : attend_split_on_gpu(call, out);
  if (const AtenKernel kernel = choose_aten_kernel(check, r, p, {statistics.defined()}); kernel != AtenKernel::none)
    return attend_by_aten(kernel, r, p, to);
  if (!call.writes_all_queries) zero({out, statistics, remainder});
  if (check.on_cpu()) return call.on_cpu(cpu::attend_tiled, p, out, statistics, remainder);
  gpu::with_storage_type(p.q.dtype, [&]<typename T>(T) {
    if (p.value_size <= 64) {
      attend_tiled_on_gpu<gpu::AttendTiled<T, 64>>(call, to);
    } else {
      attend_tiled_on_gpu<gpu::AttendTiled<T, 128>>(call, to);
    }
  });
}

void attend_backward(const Check& check, const Request& r, const Tensor& given_grad, const Results& saved,
                     Gradients& to) {
  const Call call(check, r);
  if (saved.out.numel() == 0) return zero({to.q, to.k, to.v, to.bias, to.rel_pos_h, to.rel_pos_w});
  std::optional<DeterministicLaunches> deterministic;
  if (r.deterministic && !check.on_cpu()) deterministic.emplace();
  const bool bias_counts = to.bias_varies();
  if (const AtenKernel kernel = choose_aten_kernel(check, r, call.p, {true, bias_counts}); kernel != AtenKernel::none)
    return attend_backward_by_aten(kernel, r, call.p, given_grad, saved, to);

  const TensorOperand grad = call.as_operand(given_grad), out = call.as_operand(saved.out.contiguous());
  const Tensor statistics = saved.statistics.contiguous();
  const TensorOperand remainder =
      saved.remainder.defined() ? call.as_operand(saved.remainder.contiguous()) : TensorOperand{};
  const bool sums_q = check.on_cpu() || r.on_grid();
  const Tensor grad_q = sums_q && to.q.element_size() == 2 ? allocate(r.q, r.q.sym_sizes(), at::kFloat) : to.q;
  if (check.on_cpu() || !call.writes_all_queries) grad_q.zero_();
  if (!call.writes_all_keys) zero({to.k, to.v});
  const Tensor grad_bias = bias_counts || r.on_grid() ? bias_sums(check, call) : Tensor();
  AttentionGradientParams g = {call.p,
                               grad.operand,
                               call.as_operand(grad_q).operand,
                               call.as_operand(to.k).operand,
                               call.as_operand(to.v).operand,
                               describe_scores(grad_bias)};
  g.call.out = out.operand;
  g.call.remainder = saved.remainder.defined();
  if (g.call.remainder) g.call.out.vectorizable &= remainder.operand.vectorizable;

  if (check.on_cpu()) {
    call.on_cpu(cpu::attend_backward, g, out, statistics, remainder, grad, grad_q, to.k, to.v, grad_bias);
  } else {
    const Tensor means = allocate(r.q, leading_shape(r.q), at::kFloat);
    const auto launch = [&](auto kernel, const auto&... more) {
      call.on_gpu(kernel, kernel.blocks(g.call), g, more...);
    };
    gpu::with_storage_type(g.call.q.dtype, [&]<typename T>(T) {
      const auto of_queries = [&](auto kernel) {
        launch(kernel, out, statistics, remainder, grad, means, grad_q, grad_bias);
      };
      if (g.call.head_size <= 64) {
        of_queries(gpu::AttendGradientOfQueries<T, 64>{});
      } else {
        of_queries(gpu::AttendGradientOfQueries<T, 128>{});
      }
      launch(gpu::AttendGradientOfKeys<T, 64>{}, statistics, grad, means, to.k, to.v);
    });
  }
  if (r.on_grid()) rel_pos_backward(r, grad_bias.transpose(1, 2), grad_q, to);
  if (!grad_q.is_same(to.q)) to.q.copy_(grad_q);
  if (to.bias.defined()) {
    if (bias_counts) {
      to.bias.copy_(grad_bias.sum_to_size(to.bias.sizes()));
    } else {
      to.bias.zero_();
    }
  }
}

}  // namespace bt
