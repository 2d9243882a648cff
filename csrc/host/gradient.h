// Gradient formulas in C++, for ops that make one cheap pass. Beside such a pass a Python formula is slow.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <functional>

#include "host/tensors.h"

namespace bt {

using Tensors = std::vector<Tensor>;

// What a formula is given. A call's inputs are its tensors, lists flattened and absent ones included.
struct Backward {
  struct Input {
    bool wanted = false;
    c10::SymIntArrayRef shape;
    at::ScalarType dtype = at::ScalarType::Undefined;
  };

  const Tensor& grad() const { return grads[0]; }

  Tensors grads, saved;
  c10::SmallVector<Input, 3> inputs;
  c10::SmallVector<c10::IValue, 3> options;  // the other arguments, in order
};

// Chooses the tensors to save.
using Save = Tensors (*)(const Tensors& inputs, const Tensors& results);
inline Tensors save_nothing(const Tensors&, const Tensors&) { return {}; }
inline Tensors save_inputs(const Tensors& inputs, const Tensors&) { return inputs; }
inline Tensors save_results(const Tensors&, const Tensors& results) { return results; }

// Gives the inputs' gradients. It may stop after the last input that has one.
using Formula = std::function<Tensors(const Backward&)>;

// For an op that returns one tensor or one list. The formula calls ops, so it can be traced and differentiated.
void define_gradient(torch::Library& m, const char* name, Save save, Formula formula);

// One of the pack's ops, for a formula to call with all its arguments. Keep it in a function's static variable.
class Op {
 public:
  explicit Op(const char* name, const char* overload = "");

  template <typename... Arguments>
  Tensor operator()(const Arguments&... arguments) const {
    torch::jit::Stack stack;
    stack.reserve(sizeof...(Arguments));
    (stack.emplace_back(arguments), ...);
    handle_.callBoxed(stack);
    return std::move(stack[0]).toTensor();
  }

 private:
  c10::OperatorHandle handle_;
};

}  // namespace bt
