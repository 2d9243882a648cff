// One torch::autograd::Function records every formula. Unlike a bare Node, it keeps its interface from one release of
// torch to the next, and compiled autograd can run it. For that, all it remembers is in the context's saved data.
#include "host/gradient.h"

#include <torch/csrc/autograd/custom_function.h>

#include <deque>

#include "host/gate.h"

namespace bt {
namespace {

using torch::autograd::AutogradContext;
using torch::jit::Stack;

struct Rule {
  Save save;
  Formula formula;
};

// Filled as the library loads.
std::deque<Rule>& rules() {
  static std::deque<Rule> all;
  return all;
}

struct Call {
  const c10::OperatorHandle& op;
  c10::DispatchKeySet keys;
  Stack& stack;
  i64 rule;
  Tensors inputs = {};
  c10::SmallVector<c10::IValue, 3> options = {};
};

constexpr i64 kNoTensor = -1;

// The rule, and then of each input its rank, dtype and sizes, or kNoTensor.
c10::IValue outline(const Call& call) {
  c10::SmallVector<SymInt, 16> numbers{SymInt(call.rule)};
  for (const Tensor& t : call.inputs) {
    numbers.emplace_back(t.defined() ? t.dim() : kNoTensor);
    if (!t.defined()) continue;
    numbers.emplace_back(i64(t.scalar_type()));
    numbers.append(t.sym_sizes().begin(), t.sym_sizes().end());
  }
  return c10::SymIntArrayRef(numbers);
}

}  // namespace

struct Gradient : torch::autograd::Function<Gradient> {
  static Tensors forward(AutogradContext* context, at::TensorList, Call* call) {
    {
      const at::AutoDispatchBelowAutograd guard;
      call->op.redispatchBoxed(call->keys & c10::after_autograd_keyset, &call->stack);
    }
    const c10::IValue& returned = call->stack.back();
    Tensors results = returned.isTensor() ? Tensors{returned.toTensor()} : returned.toTensorVector();
    context->save_for_backward(rules()[call->rule].save(call->inputs, results));
    context->saved_data["outline"] = outline(*call);
    for (size_t i = 0; i < call->options.size(); ++i)
      context->saved_data[std::to_string(i)] = std::move(call->options[i]);
    return results;
  }

  static Tensors backward(AutogradContext* context, Tensors grads) {
    Backward given{std::move(grads), context->get_saved_variables(), {}, {}};
    const std::vector<SymInt> numbers = context->saved_data.at("outline").toSymIntVector();
    size_t edges = 0;
    for (size_t at = 1; at < numbers.size();) {
      Backward::Input& input = given.inputs.emplace_back();
      const i64 rank = numbers[at++].expect_int();
      if (rank == kNoTensor) continue;
      input.wanted = context->needs_input_grad(edges++);
      input.dtype = at::ScalarType(numbers[at++].expect_int());
      input.shape = c10::SymIntArrayRef(numbers).slice(at, rank);
      at += rank;
    }
    for (size_t i = 0; i + 1 < context->saved_data.size(); ++i)
      given.options.push_back(context->saved_data.at(std::to_string(i)));

    Tensors found = rules()[numbers[0].expect_int()].formula(given), ordered(edges + 1);  // the last is for `call`
    for (size_t i = 0, edge = 0; i < found.size(); ++i) {
      if (given.inputs[i].dtype != at::ScalarType::Undefined) ordered[edge++] = std::move(found[i]);
    }
    return ordered;
  }
};

namespace {

class Recorder final : public c10::OperatorKernel {
 public:
  explicit Recorder(i64 rule) : rule_(rule) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    Call call{op, keys, *stack, rule_};
    const std::vector<c10::Argument>& arguments = op.schema().arguments();
    const c10::IValue* value = stack->data() + (stack->size() - arguments.size());
    for (const c10::Argument& argument : arguments) {
      if (value->isTensor()) {
        call.inputs.push_back(value->toTensor());
      } else if (value->isTensorList()) {
        for (const c10::IValue& item : value->toListRef()) call.inputs.push_back(item.toTensor());
      } else if (value->isNone() && *argument.type() == *c10::OptionalType::ofTensor()) {
        call.inputs.emplace_back();
      } else {
        call.options.push_back(*value);
      }
      ++value;
    }
    c10::SmallVector<Tensor, 3> present;
    for (const Tensor& t : call.inputs) {
      if (t.defined()) present.push_back(t);
    }
    Tensors results = Gradient::apply(at::TensorList(present), &call);
    stack->back() = stack->back().isTensor() ? c10::IValue(std::move(results[0])) : c10::IValue(std::move(results));
  }

 private:
  i64 rule_;
};

}  // namespace

void define_gradient(torch::Library& m, const char* name, Save save, Formula formula) {
  rules().push_back({save, std::move(formula)});
  auto recorder = std::make_unique<Recorder>(i64(rules().size()) - 1);
  m.impl(name, torch::dispatch(kCompiledFormula, torch::CppFunction::makeFromBoxedFunctor(std::move(recorder))));
}

Op::Op(const char* name, const char* overload)
    : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(("brotensor::" + std::string(name)).c_str(), overload)) {}

}  // namespace bt
