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

  // Checks a weight of [out, in], or a stack of [experts, out, in]. The qtype is "float", "int8" or a GGUF type.
  AnyWeight(const Check& check, Names names, const Tensor& weight, std::string_view qtype, OptionalTensor scales,
            OptionalTensor bias, bool stacked = false);

  SymInt out_features() const { return weight_.sym_size(-2); }
  SymInt in_features() const { return in_features_; }
  void check_in_features(const Check& check, const SymInt& wanted) const;

  bool is_packed() const { return type_.has_value(); }

  // Of the weight, or of a stack's first. It describes tensor(), which it may first replace by a copy. It has pointers
  // only on a CPU.
  WeightView view(const Check& check);
  const Tensor& tensor() const { return weight_; }
  const OptionalTensor& scales() const { return scales_; }
  const OptionalTensor& bias() const { return bias_; }

  // y = x weight^T + bias. `y` has rows that one stride walks.
  void multiply(const Check& check, const Tensor& x, bool int8_activations, const Tensor& y) const;

 private:
  const char* name_;
  std::string_view qtype_;
  SymInt in_features_;
  Tensor weight_;
  OptionalTensor scales_, bias_;
  std::optional<QType> type_;
};

}  // namespace bt
