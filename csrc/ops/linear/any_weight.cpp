#include "ops/linear/any_weight.h"

#include "ops/linear/linear_ops.h"

namespace bt {

AnyWeight::AnyWeight(const Check& check, Names names, const Tensor& weight, std::string_view qtype,
                     OptionalTensor scales, OptionalTensor bias, bool stacked)
    : name_(names.weight), qtype_(qtype), weight_(weight), scales_(std::move(scales)), bias_(std::move(bias)) {
  check.device(names.weight, weight);
  check.rank(names.weight, weight, 2 + stacked, stacked ? "[E, out, in]" : "[out, in]");
  in_features_ = weight.sym_size(-1);
  if (qtype == "float") {
    check.floating(names.weight, weight);
  } else if (qtype == "int8") {
    type_ = kInt8;
    check.dtype(names.weight, weight, at::kChar);
  } else {
    type_ = parse_qtype(check, names.qtype, qtype);
    in_features_ = check_blocks(check, names.weight, weight, *type_, qtype);
  }
  check.that(given(scales_) == (type_ == kInt8), names.scales, "must be given for int8, and only for it, got ",
             given(scales_) ? "a tensor" : "None", " for ", qtype);
  check.floating(names.scales, scales_, leading_shape(weight));
  check.floating(names.bias, bias_, leading_shape(weight));
}

void AnyWeight::check_in_features(const Check& check, const SymInt& wanted) const {
  check.that(in_features_.sym_eq(wanted), name_, "must have rows of ", wanted, " values, got shape ",
             weight_.sym_sizes(), ", which is ", in_features_, " in ", qtype_);
}

WeightView AnyWeight::view(const Check& check) {
  // Without its experts' dimension.
  const auto first_of = [&](const OptionalTensor& t) {
    Operand operand = describe(t);
    if (weight_.dim() == 2 || !given(t)) return operand;
    operand.vectorizable &= operand.stride[0] * t->element_size() % 16 == 0;
    operand.stride[0] = std::exchange(operand.stride[1], 0);
    return operand;
  };
  WeightView view = {nullptr, nullptr, nullptr, {}, {}, first_of(scales_), first_of(bias_)};
  if (type_) {
    const PackedRows rows(check, weight_, *type_);
    weight_ = rows.described.tensor;
    view.packed = rows.packed;
  } else {
    view.packed.columns = weight_.size(-1);
    view.floats = first_of(weight_);
  }
  view.packed.rows = weight_.size(-2);
  if (check.on_cpu()) {
    view.data = cpu::address<const void>(present(weight_));
    view.scales = cpu::address<const void>(present(scales_));
    view.bias = cpu::address<const void>(present(bias_));
  }
  return view;
}

void AnyWeight::multiply(const Check& check, const Tensor& x, bool int8_activations, const Tensor& y) const {
  if (type_) return packed_linear_into(check, x, weight_, *type_, scales_, bias_, int8_activations, y);
  linear_into(check, x, weight_, bias_, y);
}

}  // namespace bt
