// Cross-entropy, of whole rows or of segments. Between the two directions only four numbers a line are kept.
#include <algorithm>

#include "cpu/threads.h"
#include "host/library.h"
#include "host/reduction.h"
#include "ops/loss/loss_reduction.h"
#include "ops/loss/xent_gpu.h"

namespace bt {
namespace {

// A position is compared with a class in float32.
constexpr i64 kMostClasses = 1 << 24;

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
    check.has_rows("logits", logits);
    classes ? check.indices("target", target) : check.floating("target", target);
    check.shape("target", target, classes ? c10::SymIntArrayRef(leading_shape(logits)) : logits.sym_sizes());
    check.mask("mask", mask, logits.sym_sizes());
    check.that(classes || ignore_index == -100, "ignore_index", "needs a target of classes, got ", ignore_index,
               " beside probabilities");
    check.fraction("label_smoothing", smoothing);
    if (offsets && !(!offsets->empty() && offsets->front() >= 0 && std::ranges::is_sorted(*offsets) &&
                     holds(logits.sym_size(-1).sym_ge(offsets->back())))) {
      check.fail("offsets", "must rise within the ", logits.sym_size(-1), " columns, got ",
                 std::string_view(c10::str(*offsets)));
    }
    if (classes && !check.fake())
      check.that(logits.size(-1) <= kMostClasses, "logits", "must have at most ", kMostClasses, " classes, got ",
                 logits.size(-1));
  }

  // [segments, 4, ...].
  Shape statistics_shape() const {
    Shape shape = {segments(), 4};
    shape.append(leading_shape(logits));
    return shape;
  }

  std::tuple<Tensor, Tensor> forward(bool keep) const {
    const Tensor loss = wide(leading_shape(logits)), statistics = keep ? wide(statistics_shape()) : Tensor();
    if (check.fake()) return {loss, statistics};
    if (classes) vet_classes();
    const Tensor parts = offsets ? wide(with_last(logits, segments())) : Tensor();
    const cpu::FlushSubnormals flush;
    const LineKernels kernels[] = {lines_of<Xent<kOnlyClasses>>(), lines_of<Xent<kClasses>>(),
                                   lines_of<Xent<kProbabilities>>()};
    for (i64 i = 0; i < segments(); ++i) {
      const std::vector<Tensor> kept = keep ? statistics[i].unbind() : std::vector<Tensor>(4);
      const Tensor x = segment(logits, i);
      run_lines(check, kernels[targets], x.sizes(),
                {{x, {segment(mask, i), 1}, probabilities(i)},
                 {class_slot()},
                 {},
                 {offsets ? parts.select(-1, i) : loss, kept[0], kept[1], kept[2], kept[3]},
                 settings});
    }
    if (offsets) total(check, parts, loss);
    return {loss, statistics};
  }

  std::tuple<Tensor, Tensor> backward(const Tensor& grad, const Tensor& statistics, bool target_grad) const {
    check.that(!classes || !target_grad, "target_grad", "needs a target of probabilities, got ", target.scalar_type());
    const Tensor grad_logits = allocate(logits), grad_target = target_grad ? allocate(target) : nothing(logits);
    if (check.fake()) return {grad_logits, grad_target};
    if (classes) vet_classes();
    if (offsets && offsets->back() - offsets->front() < logits.size(-1)) grad_logits.zero_(), grad_target.zero_();
    const cpu::FlushSubnormals flush;
    const LineKernels kernels[] = {lines_of<XentBackward<kOnlyClasses>>(), lines_of<XentBackward<kClasses>>(),
                                   lines_of<XentBackward<kProbabilities>>()};
    for (i64 i = 0; i < segments(); ++i) {
      const std::vector<Tensor> kept = statistics[i].unbind();
      const Tensor x = segment(logits, i);
      run_lines(check, kernels[targets], x.sizes(),
                {{x, {segment(mask, i), 1}, probabilities(i)},
                 {class_slot(), grad, kept[0], kept[1], kept[2], kept[3]},
                 {segment(grad_logits, i), target_grad ? segment(grad_target, i) : Tensor()},
                 {},
                 settings,
                 false,
                 chunk_length(check, false)});
    }
    return {grad_logits, grad_target};
  }

 private:
  i64 segments() const { return offsets ? offsets->size() - 1 : 1; }
  Tensor wide(c10::SymIntArrayRef shape) const { return allocate(logits, shape, arithmetic_type(logits)); }
  Tensor probabilities(i64 i) const { return classes ? Tensor() : segment(target, i); }
  LineSlot class_slot() const { return classes ? LineSlot(target) : LineSlot(); }

  Tensor segment(const OptionalTensor& t, i64 i) const {
    if (!given(t)) return {};
    return offsets ? t->expand(logits.sizes()).slice(-1, (*offsets)[i], (*offsets)[i + 1]) : *t;
  }

  void vet_classes() const {
    const Tensor dense = target.contiguous();
    const gpu::ClassParams p = {dense.numel(), logits.size(-1), ignore_index, dtype_of(dense)};
    if (!check.on_cpu()) return gpu::launch<gpu::VetClasses>(ceil_div(p.count, gpu::kFlatThreads), p, dense);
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
  const Settings settings;
};

using In = const Tensor&;
using Maybe = const OptionalTensor&;

template <bool kKeep>
std::tuple<Tensor, Tensor> forward(In logits, In target, Maybe mask, i64 ignore_index, double smoothing,
                                   at::OptionalIntArrayRef offsets) {
  const Check check(offsets ? "softmax_xent_segments" : "softmax_xent", "logits", logits);
  return Call(check, logits, target, mask, ignore_index, smoothing, offsets).forward(kKeep);
}

Tensor softmax_xent(In logits, In target, Maybe mask, i64 ignore_index, double smoothing) {
  return std::get<0>(forward<false>(logits, target, mask, ignore_index, smoothing, std::nullopt));
}

Tensor softmax_xent_segments(In logits, In target, at::IntArrayRef offsets, Maybe mask) {
  return std::get<0>(forward<false>(logits, target, mask, -100, 0, offsets));
}

std::tuple<Tensor, Tensor> backward(In grad, In statistics, bool target_grad, In logits, In target, Maybe mask,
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
