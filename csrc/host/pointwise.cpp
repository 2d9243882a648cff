#include "host/pointwise.h"

#include <algorithm>

namespace bt {
namespace {

// Inputs first, then outputs, as the GPU kernel takes them.
constexpr int kPointwiseSlots = kPointwiseInputs + kPointwiseOutputs, kFirstPointwiseOutput = kPointwiseInputs;

struct PointwiseDim {
  i64 size;
  i64 stride[kPointwiseSlots];
};

DType arithmetic_for(at::ScalarType dtype) {
  return dtype == at::kDouble ? kF64 : at::isFloatingType(dtype) ? kF32 : dtype == at::kLong ? kI64 : kI32;
}

struct PointwiseLauncher {
  const Check& check;
  const PointwiseKernels& kernels;
  PointwiseParams params = {};
  const Tensor* tensors[kPointwiseSlots] = {};
  c10::SmallVector<PointwiseDim, kPointwiseDims> dims = {};
  bool floating = true;  // every tensor is

  PointwiseOperand& operand(int k) {
    return k < kFirstPointwiseOutput ? params.in[k] : params.out[k - kFirstPointwiseOutput];
  }

  // Sorts the dimensions by the first output's strides, and merges neighbours that are contiguous in every operand.
  void plan(at::IntArrayRef shape) {
    decltype(dims) all;
    for (i64 back = 1; back <= i64(shape.size()); ++back) {
      PointwiseDim dim = {shape[shape.size() - back], {}};
      for (int k = 0; k < kPointwiseSlots; ++k) {
        const Tensor* t = tensors[k];
        if (t && back <= t->dim() && t->size(-back) > 1) dim.stride[k] = t->stride(-back);
      }
      const auto outer = [&](const PointwiseDim& other) {
        return other.stride[kFirstPointwiseOutput] > dim.stride[kFirstPointwiseOutput];
      };
      if (dim.size > 1) all.insert(std::find_if(all.begin(), all.end(), outer), dim);
    }
    for (const PointwiseDim& dim : all) {
      bool merges = !dims.empty();
      for (int k = 0; merges && k < kPointwiseSlots; ++k)
        merges = dim.stride[k] == dims.back().stride[k] * dims.back().size;
      if (merges) {
        dims.back().size *= dim.size;
      } else {
        dims.push_back(dim);
      }
    }
    if (dims.empty()) dims.push_back({1, {}});
    if (check.on_cpu()) pair_transposed();

    params.dims = min<int>(dims.size(), kPointwiseDims);
    params.rows = 1;
    for (int d = 0; d < params.dims; ++d) {
      params.size[d] = dims[d].size;
      if (d > 0) params.rows *= dims[d].size;
      for (int k = 0; k < kPointwiseSlots; ++k) operand(k).stride[d] = dims[d].stride[k];
    }
    for (int k = 0; k < kPointwiseSlots; ++k) {
      if (tensors[k])
        operand(k).vectorizable = !check.on_cpu() && dims[0].stride[k] == 1 && misalignment(*tensors[k]) == 0;
    }
  }

  // A CPU tile spans the first two dimensions. If an input is transposed, its unit-stride dimension becomes the second.
  void pair_transposed() {
    for (int k = 0; k < kFirstPointwiseOutput; ++k) {
      const auto dense =
          std::find_if(dims.begin(), dims.end(), [&](const PointwiseDim& d) { return d.stride[k] == 1; });
      if (dims[0].stride[k] > 1 && dense != dims.end()) {
        std::rotate(dims.begin() + 1, dense, dense + 1);
        return;
      }
    }
  }

  // Dimensions beyond those that the params hold are walked here, with a launch for each index.
  void run(size_t count) {
    if (count <= kPointwiseDims) return launch();
    const PointwiseDim& dim = dims[count - 1];
    for (i64 i = 0; i < dim.size; ++i) {
      run(count - 1);
      for (int k = 0; k < kPointwiseSlots; ++k) operand(k).first += dim.stride[k];
    }
    for (int k = 0; k < kPointwiseSlots; ++k) operand(k).first -= dim.stride[k] * dim.size;
  }

  // The kernel of the dense path, if the functor has one and the call suits it.
  const gpu::Kernel* dense_kernel() {
    const DType dtype = params.out[0].dtype;
    const gpu::Kernel* kernel = dtype == kF16 ? kernels.dense_f16 : dtype == kBF16 ? kernels.dense_bf16 : nullptr;
    if (!kernel || dims.size() > 2 || params.rows * params.size[0] / gpu::kPack > INT32_MAX) return nullptr;
    for (int k = 0; k < kPointwiseSlots; ++k) {
      const int count = k < kFirstPointwiseOutput ? kernels.cpu.inputs : kFirstPointwiseOutput + kernels.cpu.outputs;
      const PointwiseOperand& t = operand(k);
      if (k < count && (t.dtype != dtype || !t.vectorizable || (t.first | t.stride[1] | params.size[0]) % gpu::kPack))
        return nullptr;
    }
    return kernel;
  }

  void launch_on_gpu() {
    if (const gpu::Kernel* dense = dense_kernel()) {
      const i64 blocks = ceil_div(gpu::flat_blocks(params.rows, params.size[0]), gpu::kDensePacks);
      return gpu::submit({*dense, blocks, &params, tensors});
    }
    const bool packed = floating && params.arithmetic == kF32;
    const gpu::Kernel* kernel = packed                      ? kernels.packed
                                : params.arithmetic == kF32 ? kernels.mixed
                                : params.arithmetic == kI32 ? kernels.int32
                                                            : kernels.int64;
    TORCH_INTERNAL_ASSERT(kernel, "a pointwise functor met a dtype that it was not listed for");
    const i64 blocks =
        packed ? gpu::flat_blocks(params.rows, params.size[0]) : gpu::mixed_blocks(params.rows * params.size[0]);
    gpu::submit({*kernel, blocks, &params, tensors});
  }

  void launch() {
    if (!check.on_cpu()) return launch_on_gpu();
    TORCH_INTERNAL_ASSERT(kernels.cpu.by_dtype[params.arithmetic], "a pointwise functor has no loop for its dtype");
    const void* in[kPointwiseInputs];
    void* out[kPointwiseOutputs];
    for (int k = 0; k < kPointwiseInputs; ++k) in[k] = cpu::address<const void>(tensors[k]);
    for (int k = 0; k < kPointwiseOutputs; ++k) out[k] = cpu::address<void>(tensors[kFirstPointwiseOutput + k]);
    cpu::pointwise_tiles.run(params, kernels.cpu, in, out);
  }
};

}  // namespace

Constant::Constant(const at::Scalar& value) : Constant(value.toDouble()) {
  if (!value.isFloatingPoint()) number.integer = value.type() == at::kUInt64 ? i64(value.toUInt64()) : value.toLong();
}

void run_pointwise(const Check& check, const PointwiseKernels& kernels, at::IntArrayRef shape,
                   c10::ArrayRef<PointwiseArg> out, c10::ArrayRef<PointwiseArg> in, const FunctorSettings& settings) {
  if (c10::multiply_integers(shape) == 0) return;
  PointwiseLauncher launcher{check, kernels};
  const auto bind = [&](int k, const PointwiseArg& slot) {
    const Tensor* t = slot.tensor;
    if (!t || (k < kFirstPointwiseOutput && !check.on_cpu() && t->dim() == 0 && t->is_cpu())) {
      launcher.operand(k).number = Constant(t ? number_in(*t) : slot.number).number;
      return;
    }
    launcher.tensors[k] = t;
    launcher.floating &= t->is_floating_point();
    launcher.operand(k).dtype = element_type(t->scalar_type());
    launcher.operand(k).first = slot.column ? slot.column * t->stride(-1) : 0;
  };
  for (size_t k = 0; k < in.size(); ++k) bind(k, in[k]);
  for (size_t k = 0; k < out.size(); ++k) bind(kFirstPointwiseOutput + k, out[k]);
  for (int i = 0; i < kPointwiseScalars; ++i) launcher.params.scalar[i] = settings.scalar[i].number;
  launcher.params.arithmetic = arithmetic_for(settings.computes_as.value_or(out[0].tensor->scalar_type()));
  std::copy_n(settings.mode, 2, launcher.params.mode);
  launcher.plan(shape);
  launcher.run(launcher.dims.size());
}

}  // namespace bt
