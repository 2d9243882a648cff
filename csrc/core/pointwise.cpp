#include "core/pointwise.h"

#include <algorithm>

namespace bt {
namespace {

// Inputs first, then outputs, as the GPU kernel takes them.
constexpr int kSlots = kPointwiseInputs + kPointwiseOutputs, kFirstOutput = kPointwiseInputs;

struct Dimension {
  i64 size;
  i64 stride[kSlots];
};

struct Walk {
  const Check& check;
  const PointwiseKernels& kernels;
  PointwiseParams params = {};
  const Tensor* tensors[kSlots] = {};
  c10::SmallVector<Dimension, kPointwiseDims> dims = {};

  PointwiseOperand& operand(int k) { return k < kFirstOutput ? params.in[k] : params.out[k - kFirstOutput]; }

  // Orders the dimensions as the first output lies in memory, and merges those that every operand walks as
  // one.
  void plan(at::IntArrayRef shape) {
    decltype(dims) all;
    for (i64 back = 1; back <= i64(shape.size()); ++back) {
      Dimension dim = {shape[shape.size() - back], {}};
      for (int k = 0; k < kSlots; ++k) {
        const Tensor* t = tensors[k];
        if (t && back <= t->dim() && t->size(-back) > 1) dim.stride[k] = t->stride(-back);
      }
      const auto outer = [&](const Dimension& other) { return other.stride[kFirstOutput] > dim.stride[kFirstOutput]; };
      if (dim.size > 1) all.insert(std::find_if(all.begin(), all.end(), outer), dim);
    }
    for (const Dimension& dim : all) {
      bool merges = !dims.empty();
      for (int k = 0; merges && k < kSlots; ++k) merges = dim.stride[k] == dims.back().stride[k] * dims.back().size;
      if (merges) {
        dims.back().size *= dim.size;
      } else {
        dims.push_back(dim);
      }
    }
    if (dims.empty()) dims.push_back({1, {}});

    params.dims = lesser<int>(dims.size(), kPointwiseDims);
    params.rows = 1;
    for (int d = 0; d < params.dims; ++d) {
      params.size[d] = dims[d].size;
      if (d > 0) params.rows *= dims[d].size;
      for (int k = 0; k < kSlots; ++k) operand(k).stride[d] = dims[d].stride[k];
    }
    for (int k = 0; k < kSlots; ++k) {
      if (tensors[k]) operand(k).wide = !check.on_cpu() && dims[0].stride[k] == 1 && misalignment(*tensors[k]) == 0;
    }
  }

  // Dimensions beyond those that the params hold are walked here, with a launch for each index.
  void run(size_t count) {
    if (count <= kPointwiseDims) return launch();
    const Dimension& dim = dims[count - 1];
    for (i64 i = 0; i < dim.size; ++i) {
      run(count - 1);
      for (int k = 0; k < kSlots; ++k) operand(k).first += dim.stride[k];
    }
    for (int k = 0; k < kSlots; ++k) operand(k).first -= dim.stride[k] * dim.size;
  }

  void launch() {
    if (!check.on_cpu())
      return gpu::submit({kernels.gpu, gpu::flat_blocks(params.rows, params.size[0]), &params, tensors});
    const void* in[kPointwiseInputs];
    void* out[kPointwiseOutputs];
    for (int k = 0; k < kPointwiseInputs; ++k) in[k] = cpu::address<const void>(tensors[k]);
    for (int k = 0; k < kPointwiseOutputs; ++k) out[k] = cpu::address<void>(tensors[kFirstOutput + k]);
    kernels.cpu.best()(params, in, out);
  }
};

}  // namespace

void run_pointwise(const Check& check, const PointwiseKernels& kernels, at::IntArrayRef shape, c10::ArrayRef<Slot> out,
                   c10::ArrayRef<Slot> in, const Settings& settings) {
  if (c10::multiply_integers(shape) == 0) return;
  Walk walk{check, kernels};
  const auto bind = [&](int k, const Slot& slot) {
    walk.tensors[k] = slot.tensor;
    walk.operand(k).dtype = dtype_of(*slot.tensor);
    walk.operand(k).first = slot.column ? slot.column * slot.tensor->stride(-1) : 0;
  };
  for (size_t k = 0; k < in.size(); ++k) bind(k, in[k]);
  for (size_t k = 0; k < out.size(); ++k) bind(kFirstOutput + k, out[k]);
  for (int i = 0; i < kPointwiseScalars; ++i) walk.params.scalar[i] = real(settings.scalar[i]);
  std::copy_n(settings.mode, 2, walk.params.mode);
  walk.plan(shape);
  walk.run(walk.dims.size());
}

}  // namespace bt
