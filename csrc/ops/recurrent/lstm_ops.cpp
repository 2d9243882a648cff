#include <ATen/ops/cat.h>
#include <ATen/ops/lstm.h>

#include "host/library.h"
#include "host/product.h"
#include "host/settings.h"
#include "ops/recurrent/lstm_gpu.h"

namespace bt {
namespace {

// A dense copy in the arithmetic type, for a kernel to write. An absent tensor is zero.
Tensor dense_state(const Tensor& like, const OptionalTensor& t, c10::SymIntArrayRef shape) {
  const Tensor dense = allocate(like, shape, arithmetic_type(like));
  return given(t) ? dense.copy_(*t) : dense.zero_();
}

bool is_for_aten(i64 rows) { return use_aten(rows > gpu::kLstmMostStreamedRows); }

// The right operand of the products of one phase, each with so many rows.
struct StepWeight {
  StepWeight(const Tensor& weight, gpu::LstmPhase phase, i64 rows, at::ScalarType tiles)
      : tiles(tiles), by_aten(is_for_aten(rows)) {
    if (!by_aten) {
      described = with_unit_step(weight);
      return;
    }
    // Our kernels do two things as they load the weight, which ATen needs done beforehand: round it to the tiles' type,
    // and in the forward, put a unit's four gates side by side.
    described.tensor = weight.to(tiles);
    if (phase == gpu::kForwardStep)
      described.tensor = described.tensor.unflatten(0, {kGates, -1}).transpose(0, 1).flatten(0, 1);
  }

  at::ScalarType tiles;
  bool by_aten;
  TensorOperand described;
};

// Fills in p's operands, and launches one product with its epilogue.
template <typename... Tensors>
void launch_step(gpu::LstmStepParams p, const TensorOperand& left, const StepWeight& right, const Tensors&... tensors) {
  if (right.by_aten) {
    Tensor sums;
    if (p.depth == 0) {
      sums = left.tensor.new_zeros({p.rows, p.columns}, at::kFloat);
    } else {
      const Tensor rows = left.tensor.reshape({-1, p.depth}).narrow(0, p.left_first, p.rows);
      sums = float32_product(rows.to(right.tiles), right.described.tensor.t());
    }
    return gpu::launch<gpu::LstmStep<gpu::LstmFromSums>>(gpu::flat_blocks(p.rows, p.columns), p, sums, Tensor(),
                                                         tensors...);
  }
  p.shape = {p.rows, p.columns, p.depth, 1};
  p.left = left.operand;
  p.right = right.described.operand;
  const auto launch = [&]<typename Engine>(Engine, i64 blocks) {
    gpu::launch<gpu::LstmStep<Engine>>(blocks, p, left, right.described, tensors...);
  };
  if (p.rows > gpu::kLstmMostStreamedRows) {
    return gpu::with_storage_type(element_type(right.tiles), [&]<typename T>(T) {
      launch(gpu::LstmTiled<T>{}, gpu::gemm_blocks(p.shape, gpu::kSmallGemm));
    });
  }
  const i64 blocks = gpu::gemv_blocks(p.rows, p.columns);
  if (p.rows == 1) {
    launch(gpu::LstmStreamed<1>{}, blocks);
  } else {
    launch(gpu::LstmStreamed<4>{}, blocks);
  }
}

struct Unrolled {
  Tensor y, hidden, cell, gates, cells;
};

// ATen's LSTM, which is cuDNN's, keeps no gates, so it serves inference alone. It runs in float32, as the states must.
Unrolled unroll_by_aten(const Tensor& x, const Tensor& w_ih, const Tensor& w_hh, const Tensor& bias,
                        const Tensor& hidden, const Tensor& cell) {
  // cuDNN wants the parameters end to end in one buffer, and ATen warns if it has to copy them there.
  std::vector<Tensor> parameters = {w_ih, w_hh, bias, bias.new_zeros(bias.sizes())}, flat;
  for (const Tensor& t : parameters) flat.push_back(t.flatten().to(at::kFloat));
  const Tensor buffer = at::cat(flat);
  i64 first = 0;
  for (Tensor& t : parameters) {
    t = buffer.narrow(0, first, t.numel()).view(t.sizes());
    first += t.numel();
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto [y, h, c] = at::lstm(x.to(at::kFloat), {hidden.unsqueeze(0), cell.unsqueeze(0)}, parameters,
                                  /*has_biases=*/true, 1, 0, /*train=*/false, false, false);
  const auto state = [&](const Tensor& t) { return allocate(x, hidden.sym_sizes()).copy_(t[0]); };
  return {y.to(x.scalar_type()).contiguous(), state(h), state(c), {}, {}};
}

Unrolled unroll(const Tensor& x, const Tensor& w_ih, const Tensor& w_hh, const OptionalTensor& b_ih,
                const OptionalTensor& b_hh, const OptionalTensor& h0, const OptionalTensor& c0, bool keep) {
  const Check check("lstm", "x", x);
  check.rank("x", x, 3, "[T, B, in]");
  check.floating("w_hh", w_hh);
  check.that(w_hh.dim() == 2 && holds(w_hh.sym_size(0).sym_eq(kGates * w_hh.sym_size(1))), "w_hh",
             "must be [4 hidden, hidden], got shape ", w_hh.sym_sizes());
  const SymInt length = x.sym_size(0), batch = x.sym_size(1), size = w_hh.sym_size(1), width = w_hh.sym_size(0);
  check.floating("w_ih", w_ih);
  check.shape("w_ih", w_ih, {width, x.sym_size(2)});
  check.floating("b_ih", b_ih, {width});
  check.floating("b_hh", b_hh, {width});
  check.floating("h0", h0, {batch, size});
  check.floating("c0", c0, {batch, size});
  Unrolled out;
  out.y = allocate(x, {length, batch, size});
  if (keep) out.gates = allocate(x, {length, batch, width}, arithmetic_type(x));
  if (keep) out.cells = allocate(x, {length, batch, size}, arithmetic_type(x));
  if (check.fake()) return {out.y, allocate(x, {batch, size}), allocate(x, {batch, size}), out.gates, out.cells};

  Tensor hidden = dense_state(x, h0, {batch, size});
  const Tensor cell = dense_state(x, c0, {batch, size}), bias = dense_state(x, b_ih, {width}), none;
  if (given(b_hh)) bias.add_(*b_hh);
  const bool on_cuda = !check.on_cpu() && cuda_capability(x) > 0;
  if (on_cuda && !keep && x.numel() > 0 && out.y.numel() > 0 && is_for_aten(x.size(1)))
    return unroll_by_aten(x, w_ih, w_hh, bias, hidden, cell);

  const TensorOperand tokens = as_rows(x, /*any_step=*/check.on_cpu()), from_input = with_unit_step(w_ih),
                      from_hidden = with_unit_step(w_hh);
  const LstmParams p = {x.size(0),
                        x.size(1),
                        x.size(2),
                        w_hh.size(1),
                        tokens.operand,
                        from_input.operand,
                        from_hidden.operand,
                        as_rows(out.y).operand,
                        keep};
  if (out.y.numel() > 0 && check.on_cpu()) {
    cpu::launch(cpu::lstm, p, tokens, from_input, from_hidden, bias, hidden, cell, out.y, out.gates, out.cells);
  } else if (out.y.numel() > 0) {
    if (!keep) out.gates = allocate(x, {length, batch, width}, at::kFloat);
    const StepWeight projection(from_input.tensor, gpu::kProject, p.length * p.batch, x.scalar_type());
    launch_step({p, gpu::kProject, 0, p.length * p.batch, kGates * p.size, p.inputs, 0, {}, {}, {}}, tokens, projection,
                bias, none, none, none, out.gates, none, none, none, none);
    const StepWeight recurrence(from_hidden.tensor, gpu::kForwardStep, p.batch, x.scalar_type());
    Tensor next = allocate(hidden);
    for (i64 t = 0; t < p.length; ++t, std::swap(hidden, next)) {
      launch_step({p, gpu::kForwardStep, t, p.batch, kGates * p.size, p.size, 0, {}, {}, {}}, as_rows(hidden),
                  recurrence, none, none, none, none, out.gates, out.cells, next, cell, out.y);
    }
  }
  out.hidden = hidden.to(x.scalar_type());
  out.cell = cell.to(x.scalar_type());
  return out;
}

std::tuple<Tensor, Tensor, Tensor> lstm(const Tensor& x, const Tensor& w_ih, const Tensor& w_hh,
                                        const OptionalTensor& b_ih, const OptionalTensor& b_hh,
                                        const OptionalTensor& h0, const OptionalTensor& c0) {
  const Unrolled out = unroll(x, w_ih, w_hh, b_ih, b_hh, h0, c0, false);
  return {out.y, out.hidden, out.cell};
}

std::tuple<Tensor, Tensor, Tensor, Tensor, Tensor> lstm_forward(const Tensor& x, const Tensor& w_ih, const Tensor& w_hh,
                                                                const OptionalTensor& b_ih, const OptionalTensor& b_hh,
                                                                const OptionalTensor& h0, const OptionalTensor& c0) {
  const Unrolled out = unroll(x, w_ih, w_hh, b_ih, b_hh, h0, c0, true);
  return {out.y, out.hidden, out.cell, out.gates, out.cells};
}

// Returns the gradients of the gates' arguments, of h0 and of c0, in the arithmetic type.
std::tuple<Tensor, Tensor, Tensor> lstm_backward(const OptionalTensor& grad_y, const OptionalTensor& grad_h,
                                                 const OptionalTensor& grad_c, const Tensor& w_hh,
                                                 const OptionalTensor& c0, const Tensor& gates, const Tensor& cells) {
  const Check check("_lstm_backward", "cells", cells);
  check.rank("cells", cells, 3, "[T, B, hidden]");
  check.dtype("cells", cells, arithmetic_type(cells));
  const SymInt batch = cells.sym_size(1), size = cells.sym_size(2);
  check.dtype("gates", gates, cells.scalar_type());
  check.shape("gates", gates, with_last(cells, kGates * size));
  check.floating("w_hh", w_hh, {kGates * size, size});
  check.floating("c0", c0, {batch, size});
  check.floating("grad_y", grad_y, cells.sym_sizes());
  check.floating("grad_h", grad_h, {batch, size});
  check.floating("grad_c", grad_c, {batch, size});
  const Tensor grad_gates = allocate(gates);
  if (check.fake()) return {grad_gates, allocate(cells, {batch, size}), allocate(cells, {batch, size})};

  const Tensor hidden = dense_state(cells, grad_h, {batch, size}), cell = dense_state(cells, grad_c, {batch, size}),
               none;
  if (cells.numel() == 0) return {grad_gates, hidden, cell};
  const Tensor first_cell = dense_state(cells, c0, {batch, size}), kept_gates = gates.contiguous(),
               kept_cells = cells.contiguous();
  const TensorOperand grad_output = given(grad_y) ? as_rows(*grad_y, /*any_step=*/true) : TensorOperand{};
  const LstmParams p = {cells.size(0),  cells.size(1),       0,   cells.size(2), {}, {},
                        describe(w_hh), grad_output.operand, true};
  if (check.on_cpu()) {
    cpu::launch(cpu::lstm_backward, p, w_hh, grad_output, kept_gates, kept_cells, first_cell, hidden, cell, grad_gates);
    return {grad_gates, hidden, cell};
  }
  const TensorOperand later = as_rows(grad_gates);
  const StepWeight transposed(w_hh.t(), gpu::kBackwardStep, p.batch,
                              given(grad_y) ? grad_y->scalar_type() : at::kFloat);
  for (i64 t = p.length - 1; t >= -1; --t) {
    const i64 depth = t + 1 < p.length ? kGates * p.size : 0;
    launch_step({p, gpu::kBackwardStep, t, p.batch, p.size, depth, (t + 1) * p.batch, {}, {}, {}}, later, transposed,
                grad_output, kept_gates, kept_cells, first_cell, grad_gates, none, hidden, cell, none);
  }
  return {grad_gates, hidden, cell};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m,
         "lstm(Tensor x, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None, Tensor? h0=None, Tensor? "
         "c0=None) "
         "-> (Tensor, Tensor, Tensor)",
         lstm);
  define(m,
         "_lstm_forward(Tensor x, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, Tensor? h0, Tensor? c0) "
         "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
         lstm_forward);
  define(m,
         "_lstm_backward(Tensor? grad_y, Tensor? grad_h, Tensor? grad_c, Tensor w_hh, Tensor? c0, Tensor gates, Tensor "
         "cells) "
         "-> (Tensor, Tensor, Tensor)",
         lstm_backward);
}

}  // namespace bt
