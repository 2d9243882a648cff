#include "host/library.h"
#include "ops/audio/complex_gpu.h"
#include "ops/audio/complex_tensors.h"

namespace bt {
namespace {

using Inputs = c10::SmallVector<Tensor, kComplexInputs>;

// Merges the dimensions that every input walks as one. False if too many are left.
bool plan(ComplexParams& p, at::IntArrayRef shape, const Inputs& in, int complex_bits) {
  int dims = 0;
  for (i64 back = 1; back <= i64(shape.size()); ++back) {
    const i64 size = shape[shape.size() - back];
    if (size == 1) continue;
    i64 strides[kComplexInputs] = {};
    bool merges = dims > 0;
    for (size_t k = 0; k < in.size(); ++k) {
      const i64 d = in[k].dim() - (complex_bits >> k & 1) - back;
      strides[k] = d >= 0 && in[k].size(d) > 1 ? in[k].stride(d) : 0;
      merges = merges && strides[k] == p.in[k].stride[dims - 1] * p.size[dims - 1];
    }
    if (merges) {
      p.size[dims - 1] *= size;
      continue;
    }
    if (dims == kComplexDims) return false;
    for (size_t k = 0; k < in.size(); ++k) p.in[k].stride[dims] = strides[k];
    p.size[dims++] = size;
  }
  p.rows = p.size[1] * p.size[2] * p.size[3];
  return true;
}

// `out` has the shape that the inputs broadcast to.
void map(const Check& check, ComplexOp op, Inputs in, const Tensor& out, const Tensor& second = {}) {
  if (check.fake() || out.numel() == 0) return;
  int complex_bits = 0, complex_output = 0;
  with_complex_functor(op,
                       [&]<typename F>(F) { complex_bits = F::kComplexInputBits, complex_output = F::kComplexOutput; });
  const at::IntArrayRef shape = out.sizes().slice(0, out.dim() - complex_output);
  ComplexParams p = {{1, 1, 1, 1}, 0, {}, dtype_of(out), op};
  if (!plan(p, shape, in, complex_bits)) {
    for (size_t k = 0; k < in.size(); ++k) {
      at::DimVector full(shape.begin(), shape.end());
      if (complex_bits >> k & 1) full.push_back(2);
      in[k] = in[k].expand(full).contiguous();
    }
    return map(check, op, in, out, second);
  }
  for (size_t k = 0; k < in.size(); ++k) {
    p.in[k].part = complex_bits >> k & 1 ? in[k].stride(-1) : 0;
    p.in[k].dtype = dtype_of(in[k]);
    p.in[k].aligned = misalignment(in[k]) == 0;
  }
  in.resize(kComplexInputs);
  if (check.on_cpu()) return cpu::launch(cpu::map_complex, p, in[0], in[1], in[2], out, second);
  with_complex_functor(op, [&]<typename F>(F) {
    gpu::launch<gpu::MapComplex<F>>(gpu::flat_blocks(p.rows, p.size[0]), p, in[0], in[1], in[2], out, second);
  });
}

Tensor complex_mul(const Tensor& a, const Tensor& b, bool conjugate) {
  const Check check("complex_mul", "a", a);
  check_pairs(check, "a", a, 1, "[..., 2]");
  check.floating("b", b);
  check_pairs(check, "b", b, 1, "[..., 2]");
  const Tensor out = allocate(a, check.broadcast("a", a.sym_sizes(), "b", b.sym_sizes()));
  map(check, conjugate ? kComplexMulConjugate : kComplexMul, {a, b}, out);
  return out;
}

template <ComplexOp kOp>
Tensor measure(const Tensor& z) {
  const Check check(kOp == kComplexAbs ? "complex_abs" : "complex_angle", "z", z);
  check_pairs(check, "z", z, 1, "[..., 2]");
  const Tensor out = allocate(z, leading_shape(z));
  map(check, kOp, {z}, out);
  return out;
}

template <ComplexOp kOp>
Tensor measure_backward(const Tensor& grad, const Tensor& z) {
  const Check check(kOp == kComplexAbsBackward ? "_complex_abs_backward" : "_complex_angle_backward", "z", z);
  check_pairs(check, "z", z, 1, "[..., 2]");
  check.dtype("grad", grad, z.scalar_type());
  check.shape("grad", grad, leading_shape(z));
  const Tensor out = allocate(z);
  map(check, kOp, {grad, z}, out);
  return out;
}

Shape polar_shape(const Check& check, const Tensor& magnitude, const Tensor& phase) {
  check.floating("phase", phase);
  Shape shape = check.broadcast("magnitude", magnitude.sym_sizes(), "phase", phase.sym_sizes());
  shape.push_back(2);
  return shape;
}

Tensor complex_from_polar(const Tensor& magnitude, const Tensor& phase) {
  const Check check("complex_from_polar", "magnitude", magnitude);
  const Tensor out = allocate(magnitude, polar_shape(check, magnitude, phase));
  map(check, kComplexFromPolar, {magnitude, phase}, out);
  return out;
}

// Both results have grad's dtype, and the broadcast shape.
std::tuple<Tensor, Tensor> from_polar_backward(const Tensor& grad, const Tensor& magnitude, const Tensor& phase) {
  const Check check("_complex_from_polar_backward", "grad", grad);
  check.floating("magnitude", magnitude);
  check.shape("grad", grad, polar_shape(check, magnitude, phase));
  const Tensor grad_magnitude = allocate(grad, leading_shape(grad)), grad_phase = allocate(grad_magnitude);
  map(check, kComplexFromPolarBackward, {grad, magnitude, phase}, grad_magnitude, grad_phase);
  return {grad_magnitude, grad_phase};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "complex_mul(Tensor a, Tensor b, bool conjugate=False) -> Tensor", complex_mul);
  define(m, "complex_abs(Tensor z) -> Tensor", measure<kComplexAbs>);
  define(m, "complex_angle(Tensor z) -> Tensor", measure<kComplexAngle>);
  define(m, "complex_from_polar(Tensor magnitude, Tensor phase) -> Tensor", complex_from_polar);
  define(m, "_complex_abs_backward(Tensor grad, Tensor z) -> Tensor", measure_backward<kComplexAbsBackward>);
  define(m, "_complex_angle_backward(Tensor grad, Tensor z) -> Tensor", measure_backward<kComplexAngleBackward>);
  define(m, "_complex_from_polar_backward(Tensor grad, Tensor magnitude, Tensor phase) -> (Tensor, Tensor)",
         from_polar_backward);
}

}  // namespace bt
