// A weight that is float or packed, for the ops that take either.
#pragma once
#include "ops/linear/weight_view.h"
#include "ops/quant/quant_ops.h"

namespace bt {

class AnyWeight {
 public:
  // What the op calls the constructor's arguments.
  struct Names {
    const char *weight, *qtype, *scales, *bias;
  };

  // Checks a weight of [out, in]. The qtype is "float", "int8" or a GGUF type.
  AnyWeight(const Check& check, Names names, const Tensor& weight, std::string_view qtype, OptionalTensor scales,
            OptionalTensor bias, const SymInt& in_features);

  SymInt out_features() const { return weight_.sym_size(0); }
  bool is_packed() const { return type_.has_value(); }

  // Valid while this lives.
  WeightView view(const Check& check);

  // y = x weight^T + bias. `y` has rows that one stride walks.
  void multiply(const Check& check, const Tensor& x, bool int8_activations, const Tensor& y) const;

 private:
  Tensor weight_;
  OptionalTensor scales_, bias_;
  std::optional<QType> type_;
};

}  // namespace bt
