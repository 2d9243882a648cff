// A checked request, as the attention kernels take it.
#pragma once
#include "cpu/threads.h"
#include "host/gpu_launch.h"
#include "ops/attention/flash_request.h"

namespace bt {

// What every kernel is given first.
struct AttentionCall {
  AttentionCall(const Check& check, const Request& r);

  // Packed operands get a batch of 1.
  TensorOperand as_operand(const Tensor& t) const { return with_unit_step(t.dim() == 3 ? t.unsqueeze(0) : t); }

  template <typename Kernel, typename Params, typename... Tensors>
  void on_cpu(const Kernel& kernel, const Params& params, const Tensors&... more) const {
    const cpu::FlushSubnormals flush;
    cpu::launch(kernel, params, q, k, v, query_bounds, key_bounds, r.block_table, r.mask, bias, r.sinks, r.alibi_slopes,
                rng, more...);
  }

  template <typename Kernel, typename... Tensors>
  void on_gpu(i64 blocks, const typename Kernel::Params& params, const Tensors&... more) const {
    gpu::launch<Kernel>(blocks, params, q, k, v, query_bounds, key_bounds, r.block_table, r.mask, bias, r.sinks,
                        r.alibi_slopes, rng, more...);
  }

  const Request& r;
  TensorOperand q = as_operand(r.q), k = as_operand(r.k), v = as_operand(r.v);
  Tensor query_bounds, key_bounds, rng;
  OptionalTensor bias = r.bias;
  AttentionParams p = {};
  bool writes_all_queries = true, writes_all_keys = true;
};

// A tensor that broadcasts to [B, H, Lq, Lk].
Operand describe_scores(const OptionalTensor& t);

// flash_on_gpu.cpp.
void attend_on_gpu(AttentionCall& call, const Results& to);

// What the backward kernels take beside the call.
struct BackwardInputs {
  TensorOperand grad;
  Tensor statistics, means;
};

// Fills the gradients of k and v, adds to `bias_sums` if that is defined, and returns q's gradient in float32.
Tensor attend_backward_on_gpu(AttentionCall& call, BackwardInputs in, const Gradients& to, const Tensor& bias_sums);

}  // namespace bt
