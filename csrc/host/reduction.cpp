#include "host/reduction.h"

#include <algorithm>

#include "host/sum_reduction.h"

namespace bt {
namespace {

// Each kind of operand in turn, as the kernels take them.
constexpr int kFirstSliceInput = kReductionInputs, kFirstOutput = kFirstSliceInput + kReductionSliceInputs,
              kFirstResult = kFirstOutput + kReductionOutputs, kReductionSlots = kFirstResult + kReductionResults;

struct ReductionDim {
  i64 size;
  i64 stride[kReductionSlots];
};

struct ReductionLauncher {
  const Check& check;
  const ReductionKernels& kernels;
  ReductionParams params = {};
  const Tensor* tensors[kReductionSlots] = {};
  c10::SmallVector<ReductionDim, kReductionDims> dims = {};
  bool grouped = false;

  ReductionOperand& operand(int k) {
    return k < kFirstSliceInput ? params.in[k]
           : k < kFirstOutput   ? params.slice_in[k - kFirstSliceInput]
           : k < kFirstResult   ? params.out[k - kFirstOutput]
                                : params.result[k - kFirstResult];
  }

  void bind(int first, ReductionArgs slots) {
    for (const ReductionArg& slot : slots) {
      tensors[first] = slot.tensor;
      ReductionOperand& t = operand(first++);
      t.dtype = slot.tensor ? element_type(slot.tensor->scalar_type()) : kAbsent;
      t.number = Constant(slot.number).number;
      t.group = slot.group;
      grouped |= slot.group > 1;
    }
  }

  // Operand k's stride in the dimension that is `back` from the last of the call's shape, or 0 if it broadcasts there.
  i64 stride_of(int k, i64 back, bool chunked) const {
    const bool per_slice = (k >= kFirstSliceInput && k < kFirstOutput) || (k >= kFirstResult && !chunked);
    const Tensor* t = tensors[k];
    const i64 d = t ? t->dim() - 1 - back + per_slice : -1;
    return d >= 0 && d < t->dim() && t->size(d) != 1 ? t->stride(d) : 0;
  }

  // Neighbouring dimensions are merged where every operand allows it.
  void plan(at::IntArrayRef shape, bool chunked) {
    for (size_t back = 1; back < shape.size(); ++back) {
      ReductionDim dim = {shape[shape.size() - 1 - back], {}};
      if (dim.size == 1 && back > 1) continue;
      bool continues = !dims.empty() && !(grouped && dims.size() == 1);
      for (int k = 0; k < kReductionSlots; ++k) {
        dim.stride[k] = stride_of(k, back, chunked);
        continues = continues && dim.stride[k] == dims.back().stride[k] * dims.back().size;
      }
      if (dims.size() == 1 && dims[0].size == 1 && !grouped) {
        dims[0] = dim;
      } else if (continues) {
        dims.back().size *= dim.size;
      } else {
        dims.push_back(dim);
      }
    }
    dims.resize(max<size_t>(dims.size(), kReductionDims), {1, {}});
    for (int d = 0; d < kReductionDims; ++d) params.size[d] = dims[d].size;
    for (int k = 0; k < kReductionSlots; ++k) {
      if (!tensors[k]) continue;
      ReductionOperand& t = operand(k);
      for (int d = 0; d < kReductionDims; ++d) t.stride[d] = dims[d].stride[k];
      t.step = stride_of(k, 0, chunked);
      t.vectorizable = (params.across ? t.stride[0] : t.step) == 1 && misalignment(*tensors[k]) == 0;
    }
  }

  // Dimensions beyond those that the params hold are walked here, with a launch for each index.
  void run(size_t count) {
    if (count == kReductionDims) return launch();
    const ReductionDim& dim = dims[count - 1];
    for (i64 i = 0; i < dim.size; ++i) {
      run(count - 1);
      for (int k = 0; k < kReductionSlots; ++k) operand(k).first += dim.stride[k];
    }
    for (int k = 0; k < kReductionSlots; ++k) operand(k).first -= dim.stride[k] * dim.size;
  }

  // The kernel of the dense path, if the functor has one and the call suits it.
  const gpu::Kernel* dense_kernel() {
    const DType dtype = params.in[0].dtype;
    const gpu::Kernel* kernel = dtype == kF32   ? kernels.dense_f32
                                : dtype == kF16 ? kernels.dense_f16
                                                : kernels.dense_bf16;
    const bool is_matrix = dims.size() == kReductionDims && params.size[1] * params.size[2] == 1 && !grouped;
    if (!kernel || !is_matrix || params.chunk > gpu::kMaxHeldWidth || (params.length | params.chunk) % gpu::kPack)
      return nullptr;
    const auto is_dense = [&](const ReductionOperand& t) {
      return t.dtype == dtype && t.vectorizable && t.stride[0] % gpu::kPack == 0;
    };
    bool suits = params.length > 0;
    for (int k = 0; k < kernels.cpu.inputs; ++k) {
      const ReductionOperand& t = params.in[k];
      const bool is_weight =
          t.stride[0] == 0 && params.chunks == 1 && gpu::suits_as_weights(t.dtype, t.vectorizable, dtype);
      suits &= kernels.weights >> k & 1 ? is_weight : is_dense(t);
    }
    for (int k = 0; k < kernels.cpu.outputs; ++k) suits &= is_dense(params.out[k]);
    for (const ReductionOperand& t : params.result) suits &= t.dtype == kAbsent || t.dtype == kF32;
    return suits ? kernel : nullptr;
  }

  void launch() {
    TORCH_INTERNAL_ASSERT(!params.across || kernels.across, "a reduction functor was not listed both ways");
    if (!check.on_cpu()) {
      const i64 count = gpu::slice_count(params);
      const gpu::Kernel* dense = dense_kernel();
      return gpu::submit({params.across ? *kernels.across
                          : dense       ? *dense
                                        : *kernels.along,
                          params.across ? count : gpu::row_blocks(count, params.chunk), &params, tensors});
    }
    void* data[kReductionSlots];
    for (int k = 0; k < kReductionSlots; ++k)
      data[k] =
          k < kFirstOutput ? const_cast<void*>(cpu::address<const void>(tensors[k])) : cpu::address<void>(tensors[k]);
    cpu::reduction_tiles.run(params, kernels.cpu, data);
  }
};

bool has_double(ReductionArgs slots) {
  return std::ranges::any_of(
      slots, [](const ReductionArg& slot) { return slot.tensor && slot.tensor->scalar_type() == at::kDouble; });
}

}  // namespace

void run_reduction(const Check& check, const ReductionKernels& kernels, at::IntArrayRef shape,
                   const ReductionCall& call) {
  if (c10::multiply_integers(shape.slice(0, shape.size() - 1)) == 0) return;
  ReductionLauncher launcher{check, kernels};
  ReductionParams& p = launcher.params;
  for (int k = 0; k < kReductionSlots; ++k) launcher.operand(k).group = 1;
  launcher.bind(0, call.in);
  launcher.bind(kFirstSliceInput, call.slice_in);
  launcher.bind(kFirstOutput, call.out);
  launcher.bind(kFirstResult, call.result);
  if (std::all_of(launcher.tensors + kFirstOutput, launcher.tensors + kReductionSlots, std::logical_not())) return;
  p.length = shape.back();
  p.chunk = call.chunk ? min(call.chunk, p.length) : p.length;
  p.chunks = call.chunk ? chunk_count(p.length, call.chunk) : 1;
  for (int i = 0; i < kPointwiseScalars; ++i) p.scalar[i] = call.settings.scalar[i].number;
  std::copy_n(call.settings.mode, 2, p.mode);
  p.arithmetic = has_double(call.in) ? kF64 : kF32;
  p.across = call.across;
  launcher.plan(shape, call.chunk > 0);
  launcher.run(launcher.dims.size());
}

void run_chunked_sum(const Check& check, const ReductionKernels& kernels, at::IntArrayRef shape,
                     const ReductionCall& call) {
  const i64 chunk = chunk_length(check, call.across);
  if (shape.back() <= chunk || c10::multiply_integers(shape) == 0) return run_reduction(check, kernels, shape, call);
  TORCH_INTERNAL_ASSERT(call.result.size() <= 2);
  // When lanes run across slices, the partial sums are transposed, so that neighbouring slices' sums are neighbours
  // too.
  std::vector<int64_t> sizes = shape.vec();
  sizes.back() = chunk_count(shape.back(), chunk);
  const bool transposed = call.across && sizes.size() > 1;
  if (transposed) std::swap(sizes.back(), sizes[sizes.size() - 2]);
  Tensor partials[2];
  for (size_t k = 0; k < call.result.size(); ++k) {
    if (const Tensor* wanted = call.result.begin()[k].tensor) {
      partials[k] = allocate(*wanted, c10::fromIntArrayRefKnownNonNegative(sizes),
                             has_double(call.in) ? at::kDouble : at::kFloat);
      if (transposed) partials[k] = partials[k].mT();
    }
  }
  run_reduction(check, kernels, shape,
                {.in = call.in,
                 .slice_in = call.slice_in,
                 .out = call.out,
                 .result = {partials[0], partials[1]},
                 .settings = call.settings,
                 .across = call.across,
                 .chunk = chunk});
  for (size_t k = 0; k < call.result.size(); ++k) {
    if (!partials[k].defined()) continue;
    const Tensor& out = *call.result.begin()[k].tensor;
    // Counts are added as integers, since float32 is exact only up to 2^24.
    if (out.is_floating_point()) {
      sum_last_dim(check, partials[k], out, call.across);
    } else {
      out.copy_(partials[k].sum(-1, false, at::kLong));
    }
  }
}

i64 chunk_length(const Check& check, bool across) { return across ? (check.on_cpu() ? 128 : 256) : 8192; }

void sum_last_dim(const Check& check, const Tensor& x, const Tensor& out, bool across) {
  run_chunked_sum(check, reduction_kernels<ScaledSum>(), x.sizes(),
                  {.in = {x}, .result = {out}, .settings = {.scalar = {1.0}}, .across = across});
}

i64 chunks_for(const Check& check, i64 rows, i64 width) {
  const i64 maximum = check.on_cpu() ? 64 : ceil_div<i64>(1024, ceil_div(max<i64>(width, 1), gpu::kStrip));
  return std::clamp<i64>(rows / (check.on_cpu() ? 16 : 32), 1, maximum);
}

}  // namespace bt
