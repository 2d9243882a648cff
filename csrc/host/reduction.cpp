#include "host/reduction.h"

#include <algorithm>

#include "host/sum_reduction.h"

namespace bt {
namespace {

// Each kind of operand in turn, as the kernels take them.
constexpr int kGiven = kLineInputs, kOut = kGiven + kLineConstants, kResult = kOut + kLineOutputs,
              kSlots = kResult + kLineResults;

struct Dimension {
  i64 size;
  i64 stride[kSlots];
};

struct Walk {
  const Check& check;
  const LineKernels& kernels;
  LineParams params = {};
  const Tensor* tensors[kSlots] = {};
  c10::SmallVector<Dimension, kLineDims> dims = {};
  bool grouped = false;

  LineOperand& operand(int k) {
    return k < kGiven    ? params.in[k]
           : k < kOut    ? params.given[k - kGiven]
           : k < kResult ? params.out[k - kOut]
                         : params.result[k - kResult];
  }

  void bind(int first, LineSlots slots) {
    for (const LineSlot& slot : slots) {
      tensors[first] = slot.tensor;
      LineOperand& t = operand(first++);
      t.dtype = slot.tensor ? element_type(slot.tensor->scalar_type()) : kAbsent;
      t.number = Constant(slot.number).number, t.group = slot.group;
      grouped |= slot.group > 1;
    }
  }

  // Counted from the line, which is 0.
  i64 stride_of(int k, i64 back, bool chunked) const {
    const bool per_line = (k >= kGiven && k < kOut) || (k >= kResult && !chunked);
    const Tensor* t = tensors[k];
    const i64 d = t ? t->dim() - 1 - back + per_line : -1;
    return d >= 0 && d < t->dim() && t->size(d) != 1 ? t->stride(d) : 0;
  }

  // Neighbouring dimensions are merged where every operand allows it.
  void plan(at::IntArrayRef shape, bool chunked) {
    for (size_t back = 1; back < shape.size(); ++back) {
      Dimension dim = {shape[shape.size() - 1 - back], {}};
      if (dim.size == 1 && back > 1) continue;
      bool continues = !dims.empty() && !(grouped && dims.size() == 1);
      for (int k = 0; k < kSlots; ++k) {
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
    dims.resize(greater<size_t>(dims.size(), kLineDims), {1, {}});
    for (int d = 0; d < kLineDims; ++d) params.size[d] = dims[d].size;
    for (int k = 0; k < kSlots; ++k) {
      if (!tensors[k]) continue;
      LineOperand& t = operand(k);
      for (int d = 0; d < kLineDims; ++d) t.stride[d] = dims[d].stride[k];
      t.step = stride_of(k, 0, chunked);
      t.wide = (params.across ? t.stride[0] : t.step) == 1 && misalignment(*tensors[k]) == 0;
    }
  }

  // Dimensions beyond those that the params hold are walked here, with a launch for each index.
  void run(size_t count) {
    if (count == kLineDims) return launch();
    const Dimension& dim = dims[count - 1];
    for (i64 i = 0; i < dim.size; ++i) {
      run(count - 1);
      for (int k = 0; k < kSlots; ++k) operand(k).first += dim.stride[k];
    }
    for (int k = 0; k < kSlots; ++k) operand(k).first -= dim.stride[k] * dim.size;
  }

  void launch() {
    TORCH_INTERNAL_ASSERT(!params.across || kernels.across, "a line formula was not listed both ways");
    if (!check.on_cpu()) {
      const i64 count = gpu::line_count(params);
      return gpu::submit({params.across ? *kernels.across : *kernels.along,
                          params.across ? count : gpu::row_blocks(count, params.chunk), &params, tensors});
    }
    void* data[kSlots];
    for (int k = 0; k < kSlots; ++k)
      data[k] = k < kOut ? const_cast<void*>(cpu::address<const void>(tensors[k])) : cpu::address<void>(tensors[k]);
    cpu::walk_lines.run(params, kernels.cpu, data);
  }
};

bool has_double(LineSlots slots) {
  return std::ranges::any_of(
      slots, [](const LineSlot& slot) { return slot.tensor && slot.tensor->scalar_type() == at::kDouble; });
}

}  // namespace

void run_lines(const Check& check, const LineKernels& kernels, at::IntArrayRef shape, const LineCall& call) {
  if (c10::multiply_integers(shape.slice(0, shape.size() - 1)) == 0) return;
  Walk walk{check, kernels};
  LineParams& p = walk.params;
  for (int k = 0; k < kSlots; ++k) walk.operand(k).group = 1;
  walk.bind(0, call.in), walk.bind(kGiven, call.given), walk.bind(kOut, call.out), walk.bind(kResult, call.result);
  if (std::all_of(walk.tensors + kOut, walk.tensors + kSlots, std::logical_not())) return;
  p.length = shape.back();
  p.chunk = call.chunk ? lesser(call.chunk, p.length) : p.length;
  p.chunks = call.chunk ? chunk_count(p.length, call.chunk) : 1;
  for (int i = 0; i < kPointwiseScalars; ++i) p.scalar[i] = call.settings.scalar[i].number;
  std::copy_n(call.settings.mode, 2, p.mode);
  p.arithmetic = has_double(call.in) ? kF64 : kF32;
  p.across = call.across;
  walk.plan(shape, call.chunk > 0);
  walk.run(walk.dims.size());
}

void sum_lines(const Check& check, const LineKernels& kernels, at::IntArrayRef shape, const LineCall& call) {
  const i64 chunk = chunk_length(check, call.across);
  if (shape.back() <= chunk || c10::multiply_integers(shape) == 0) return run_lines(check, kernels, shape, call);
  TORCH_INTERNAL_ASSERT(call.result.size() <= 2);
  // The sums of neighbouring lines lie as the lines do.
  std::vector<int64_t> sizes = shape.vec();
  sizes.back() = chunk_count(shape.back(), chunk);
  const bool turned = call.across && sizes.size() > 1;
  if (turned) std::swap(sizes.back(), sizes[sizes.size() - 2]);
  Tensor partials[2];
  for (size_t k = 0; k < call.result.size(); ++k) {
    if (const Tensor* wanted = call.result.begin()[k].tensor) {
      partials[k] = allocate(*wanted, c10::fromIntArrayRefKnownNonNegative(sizes),
                             has_double(call.in) ? at::kDouble : at::kFloat);
      if (turned) partials[k] = partials[k].mT();
    }
  }
  run_lines(check, kernels, shape,
            {call.in, call.given, call.out, {partials[0], partials[1]}, call.settings, call.across, chunk});
  for (size_t k = 0; k < call.result.size(); ++k) {
    if (!partials[k].defined()) continue;
    const Tensor& out = *call.result.begin()[k].tensor;
    // Float32 does not hold every count.
    out.is_floating_point() ? total(check, partials[k], out, call.across)
                            : void(out.copy_(partials[k].sum(-1, false, at::kLong)));
  }
}

i64 chunk_length(const Check& check, bool across) { return across ? (check.on_cpu() ? 128 : 256) : 8192; }

void total(const Check& check, const Tensor& x, const Tensor& out, bool across) {
  sum_lines(check, lines_of<Total>(), x.sizes(), {.in = {x}, .result = {out}, .settings = {{1.0}}, .across = across});
}

i64 chunks_for(const Check& check, i64 rows, i64 width) {
  const i64 most = check.on_cpu() ? 64 : ceil_div<i64>(1024, ceil_div(greater<i64>(width, 1), gpu::kStrip));
  return std::clamp<i64>(rows / (check.on_cpu() ? 16 : 32), 1, most);
}

}  // namespace bt
