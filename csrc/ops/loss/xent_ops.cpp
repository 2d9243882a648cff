// Cross-entropy, of whole rows or of segments. Only four numbers a row are saved for the backward.
#include <algorithm>

#include "cpu/threads.h"
#include "host/library.h"
#include "host/reduction.h"
#include "ops/loss/xent_gpu.h"
#include "ops/loss/xent_reduction.h"

namespace bt {
namespace {

// A position is compared with a class in float32.
constexpr i64 kMaxClasses = 1 << 24;

// What Xent leaves for XentBackward, for each row of one segment.
struct Saved {
  Tensor shift, z, mass, uniform_share;
};

Saved unpack(const Tensor& statistics) { return {statistics[0], statistics[1], statistics[2], statistics[3]}; }

class Call {
 public:
  Call(const Check& check, const Tensor& logits, const Tensor& target, const OptionalTensor& mask, i64 ignore_index,
       double smoothing, at::OptionalIntArrayRef offsets)
      : check(check),
        logits(logits),
        target(target),
        mask(mask),
        ignore_index(ignore_index),
        offsets(offsets),
        classes(target.defined() && !target.is_floating_point() && !offsets),
        targets(!classes                       ? kProbabilities
                : given(mask) || smoothing > 0 ? kClasses
                                               : kOnlyClasses),
        settings{{smoothing, double(ignore_index)}} {
    check.has_last_dim("logits", logits);
    if (classes) {
      check.indices("target", target);
    } else {
      check.floating("target", target);
    }
    check.shape("target", target, classes ? c10::SymIntArrayRef(leading_shape(logits)) : logits.sym_sizes());
    check.mask("mask", mask, logits.sym_sizes());
    check.that(classes || ignore_index == -100, "ignore_index", "needs a target of classes, got ", ignore_index,
               " beside probabilities");
    check.probability("label_smoothing", smoothing);
    if (offsets && !(!offsets->empty() && offsets->front() >= 0 && std::ranges::is_sorted(*offsets) &&
                     holds(logits.sym_size(-1).sym_ge(offsets->back())))) {
      check.fail("offsets", "must rise within the ", logits.sym_size(-1), " columns, got ",
                 std::string_view(c10::str(*offsets)));
    }
    if (classes && !check.fake())
      check.that(logits.size(-1) <= kMaxClasses, "logits", "must have at most ", kMaxClasses, " classes, got ",
                 logits.size(-1));
  }

  // [segments, 4, ...].
  Shape statistics_shape() const {
    Shape shape = {segments(), 4};
    shape.append(leading_shape(logits));
    return shape;
  }

  std::tuple<Tensor, Tensor> forward(bool keep) const {
    const Tensor loss = allocate_unrounded(leading_shape(logits)),
                 statistics = keep ? allocate_unrounded(statistics_shape()) : Tensor();
    if (check.fake()) return {loss, statistics};
    if (classes) check_classes();
    if (targets == kOnlyClasses && !check.on_cpu()) {
      forward_of_classes(loss, statistics);
      return {loss, statistics};
    }
    const Tensor parts = offsets ? allocate_unrounded(with_last(logits, segments())) : Tensor();
    const cpu::FlushSubnormals flush;
    const ReductionKernels kernels[] = {reduction_kernels<Xent<kOnlyClasses>>(), reduction_kernels<Xent<kClasses>>(),
                                        reduction_kernels<Xent<kProbabilities>>()};
    for (i64 i = 0; i < segments(); ++i) {
      const Saved saved = keep ? unpack(statistics[i]) : Saved{};
      const Tensor x = segment(logits, i);
      run_reduction(
          check, kernels[targets], x.sizes(),
          {.in = {x, {segment(mask, i), 1}, probabilities(i)},
           .slice_in = {class_slot()},
           .result = {offsets ? parts.select(-1, i) : loss, saved.shift, saved.z, saved.mass, saved.uniform_share},
           .settings = settings});
    }
    if (offsets) sum_last_dim(check, parts, loss);
    return {loss, statistics};
  }

  std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& statistics, bool target_grad) const {
    check.that(!classes || !target_grad, "target_grad", "needs a target of probabilities, got ", target.scalar_type());
    const Tensor grad_logits = allocate(logits),
                 grad_target = target_grad ? allocate(target) : empty_placeholder(logits);
    if (check.fake()) return {grad_logits, grad_target};
    if (classes) check_classes();
    if (offsets && offsets->back() - offsets->front() < logits.size(-1)) {
      grad_logits.zero_();
      grad_target.zero_();
    }
    const cpu::FlushSubnormals flush;
    const ReductionKernels kernels[] = {reduction_kernels<XentBackward<kOnlyClasses>>(),
                                        reduction_kernels<XentBackward<kClasses>>(),
                                        reduction_kernels<XentBackward<kProbabilities>>()};
    for (i64 i = 0; i < segments(); ++i) {
      const Saved saved = unpack(statistics[i]);
      const Tensor x = segment(logits, i);
      run_reduction(check, kernels[targets], x.sizes(),
                    {.in = {x, {segment(mask, i), 1}, probabilities(i)},
                     .slice_in = {class_slot(), grad, saved.shift, saved.z, saved.mass, saved.uniform_share},
                     .out = {segment(grad_logits, i), target_grad ? segment(grad_target, i) : Tensor()},
                     .settings = settings,
                     .chunk = chunk_length(check, false)});
    }
    return {grad_logits, grad_target};
  }

 private:
  i64 segments() const { return offsets ? offsets->size() - 1 : 1; }
  Tensor allocate_unrounded(c10::SymIntArrayRef shape) const {
    return allocate(logits, shape, arithmetic_type(logits));
  }
  Tensor probabilities(i64 i) const { return classes ? Tensor() : segment(target, i); }
  ReductionArg class_slot() const { return classes ? ReductionArg(target) : ReductionArg(); }

  Tensor segment(const OptionalTensor& t, i64 i) const {
    if (!given(t)) return {};
    return offsets ? t->expand(logits.sizes()).slice(-1, (*offsets)[i], (*offsets)[i + 1]) : *t;
  }

  void forward_of_classes(const Tensor& loss, const Tensor& statistics) const {
    const TensorOperand rows = as_rows(logits);
    const gpu::XentOfClassesParams p = {loss.numel(), logits.size(-1),  ignore_index,
                                        rows.operand, dtype_of(target), statistics.defined()};
    gpu::with_storage_type(p.logits.dtype, [&]<typename T>(T) {
      gpu::launch<gpu::XentOfClasses<T>>(gpu::row_blocks(p.rows, p.classes), p, rows, target.contiguous(), loss,
                                         statistics);
    });
  }

  void check_classes() const {
    const Tensor dense = target.contiguous();
    const gpu::ClassParams p = {dense.numel(), logits.size(-1), ignore_index, dtype_of(dense)};
    if (!check.on_cpu()) return gpu::launch<gpu::CheckClasses>(ceil_div(p.count, gpu::kFlatThreads), p, dense);
    for (i64 i = 0; i < p.count; ++i) {
      const i64 found = read_index(dense.const_data_ptr(), p.dtype, i);
      check.that(found == ignore_index || (found >= 0 && found < p.classes), "target",
                 "must be a class or ignore_index, got ", found, " for ", p.classes, " classes");
    }
  }

  const Check& check;
  const Tensor &logits, &target;
  const OptionalTensor& mask;
  const i64 ignore_index;
  const at::OptionalIntArrayRef offsets;
  const bool classes;
  const Targets targets;
  const FunctorSettings settings;
};

template <bool kKeep>
std::tuple<Tensor, Tensor> forward(const Tensor& logits, const Tensor& target, const OptionalTensor& mask,
                                   i64 ignore_index, double smoothing, at::OptionalIntArrayRef offsets) {
  const Check check(offsets ? "softmax_xent_segments" : "softmax_xent", "logits", logits);
  return Call(check, logits, target, mask, ignore_index, smoothing, offsets).forward(kKeep);
}

Tensor softmax_xent(const Tensor& logits, const Tensor& target, const OptionalTensor& mask, i64 ignore_index,
                    double smoothing) {
  return std::get<0>(forward<false>(logits, target, mask, ignore_index, smoothing, std::nullopt));
}

Tensor softmax_xent_segments(const Tensor& logits, const Tensor& target, at::IntArrayRef offsets,
                             const OptionalTensor& mask) {
  return std::get<0>(forward<false>(logits, target, mask, -100, 0, offsets));
}

std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& statistics, bool target_grad,
                                    const Tensor& logits, const Tensor& target, const OptionalTensor& mask,
                                    i64 ignore_index, double smoothing, at::OptionalIntArrayRef offsets) {
  const Check check("_xent_backward", "logits", logits);
  const Call call(check, logits, target, mask, ignore_index, smoothing, offsets);
  check.floating("grad", grad);
  check.shape("grad", grad, leading_shape(logits));
  check.dtype("statistics", statistics, arithmetic_type(logits));
  check.shape("statistics", statistics, call.statistics_shape());
  return call.backward(grad, statistics, target_grad);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  const std::string all =
      "Tensor logits, Tensor target, Tensor? mask, int ignore_index, float label_smoothing, int[]? offsets";
  define(m,
         "softmax_xent(Tensor logits, Tensor target, Tensor? mask=None, int ignore_index=-100, float "
         "label_smoothing=0.) -> Tensor",
         softmax_xent);
  define(m, "softmax_xent_segments(Tensor logits, Tensor target, int[] offsets, Tensor? mask=None) -> Tensor",
         softmax_xent_segments);
  define(m, ("_xent_forward(" + all + ") -> (Tensor, Tensor)").c_str(), forward<true>);
  define(m,
         ("_xent_backward(Tensor grad, Tensor statistics, bool target_grad, " + all + ") -> (Tensor, Tensor)").c_str(),
         backward);
}

}  // namespace bt
