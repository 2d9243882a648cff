#include "ops/linear/any_weight.h"

#include "ops/linear/linear_ops.h"

namespace bt {

AnyWeight::AnyWeight(const Check& check, Names names, const Tensor& weight, std::string_view qtype,
                     OptionalTensor scales, OptionalTensor bias, const SymInt& in_features)
    : weight_(weight), scales_(std::move(scales)), bias_(std::move(bias)) {
  check.device(names.weight, weight);
  check.rank(names.weight, weight, 2, "[out, in]");
  SymInt columns = weight.sym_size(1);
  if (qtype == "float") {
    check.floating(names.weight, weight);
  } else if (qtype == "int8") {
    type_ = kInt8;
    check.dtype(names.weight, weight, at::kChar);
  } else {
    type_ = parse_qtype(check, names.qtype, qtype);
    columns = check_blocks(check, names.weight, weight, *type_, qtype);
  }
  check.that(columns.sym_eq(in_features), names.weight, "must have rows of ", in_features, " values, got shape ",
             weight.sym_sizes(), ", which is ", columns, " in ", qtype);
  check.that(given(scales_) == (type_ == kInt8), names.scales, "must be given for int8, and only for it, got ",
             given(scales_) ? "a tensor" : "None", " for ", qtype);
  check.floating(names.scales, scales_, {out_features()});
  check.floating(names.bias, bias_, {out_features()});
}

WeightView AnyWeight::view(const Check& check) {
  const auto data = [](const auto& t) { return cpu::address<const void>(present(t)); };
  WeightView view = {nullptr, data(scales_), data(bias_), {}, {}, describe(scales_), describe(bias_)};
  if (type_) {
    const PackedRows rows(check, weight_, *type_);
    weight_ = rows.described.tensor;
    view.packed = rows.packed;
  } else {
    view.packed.rows = weight_.size(0);
    view.packed.columns = weight_.size(1);
    view.floats = describe(weight_);
  }
  view.data = data(weight_);
  return view;
}

void AnyWeight::multiply(const Check& check, const Tensor& x, bool int8_activations, const Tensor& y) const {
  if (type_) return packed_linear_into(check, x, weight_, *type_, scales_, bias_, int8_activations, y);
  linear_into(check, x, weight_, bias_, y);
}

}  // namespace bt
