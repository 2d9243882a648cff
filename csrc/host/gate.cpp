#include "host/gate.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

namespace bt {
namespace {

using torch::jit::Stack;

// Calls visit(argument, tensor) for each tensor among a call's arguments, those in lists too.
template <typename Visit>
void for_each_tensor(const c10::OperatorHandle& op, const Stack& stack, Visit visit) {
  const std::vector<c10::Argument>& arguments = op.schema().arguments();
  const c10::IValue* value = stack.data() + (stack.size() - arguments.size());
  for (const c10::Argument& argument : arguments) {
    for (const c10::IValue& item : value->isList() ? value->toListRef() : c10::ArrayRef(*value)) {
      if (item.isTensor() && item.toTensor().defined()) visit(argument, item.toTensor());
    }
    ++value;
  }
}

bool is_written(const c10::Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

bool returns_floats(const c10::OperatorHandle& op, const Stack& stack) {
  for (const c10::IValue& value : torch::jit::last(stack, op.schema().returns().size())) {
    if (!value.isTensor() || value.toTensor().is_floating_point()) return true;
  }
  return false;
}

void gate(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const bool recording = c10::GradMode::is_enabled();
  const c10::Argument *wants_gradient = nullptr, *has_tangent = nullptr;
  for_each_tensor(op, *stack, [&](const c10::Argument& argument, const at::Tensor& t) {
    if (!has_tangent && t._fw_grad(0).defined()) has_tangent = &argument;
    if (recording && !wants_gradient && t.requires_grad()) wants_gradient = &argument;
  });
  // The kernel for torch.func serves forward mode too.
  constexpr c10::DispatchKey kTransforms = c10::DispatchKey::FuncTorchDynamicLayerFrontMode;
  if (has_tangent && op.hasKernelForDispatchKey(kTransforms)) return op.callBoxedForDispatchKey(kTransforms, *stack);
  if (wants_gradient && !has_tangent && op.hasKernelForDispatchKey(c10::DispatchKey::Autograd)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  }
  // The op has no derivative. If one is wanted, it may go on only if it writes nothing and returns integers.
  const bool is_wanted = wants_gradient || has_tangent;
  if (!is_wanted || !op.schema().is_mutable()) {
    const at::AutoDispatchBelowAutograd guard;
    op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    if (!is_wanted || !returns_floats(op, *stack)) return;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!has_tangent, op.schema().name(), ": ", has_tangent->name(),
                              " has a tangent, but this op has no derivative; detach the tensor");
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.schema().name(), ": ", wants_gradient->name(),
                              " requires a gradient, but this op has no derivative; ",
                              op.schema().name().starts_with("brotensor::_")
                                  ? "it is a backward pass, so create_graph=True is not supported here"
                                  : "call it under torch.no_grad(), or detach the tensor");
}

void bump_versions(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  c10::SmallVector<at::Tensor, 4> written;
  for_each_tensor(op, *stack, [&](const c10::Argument& argument, const at::Tensor& t) {
    if (!is_written(argument)) return;
    TORCH_CHECK(!t.is_inference() || c10::InferenceMode::is_enabled(), op.schema().name(), ": ", argument.name(),
                " is an inference tensor, which may be written only under torch.inference_mode()");
    written.push_back(t);
  });
  {
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }
  for (const at::Tensor& t : written) t.unsafeGetTensorImpl()->bump_version();
}

// A negative view, such as the imaginary part of a conjugate, stores the negatives of its values. ATen's own kernel for
// these assumes that an op returns what it writes, and ours return nothing.
void resolve_negatives(const c10::OperatorHandle& op, c10::DispatchKeySet, Stack* stack) {
  for_each_tensor(op, *stack, [&](const c10::Argument& argument, const at::Tensor& t) {
    TORCH_CHECK(!is_written(argument) || !t.is_neg(), op.schema().name(), ": ", argument.name(),
                " is written, so it must not be a negative view, got one; write to its resolve_neg() instead");
  });
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value) {
    if (value->isTensor() && value->toTensor().defined()) {
      *value = value->toTensor().resolve_neg();
    } else if (value->isTensorList()) {
      c10::List<at::Tensor> resolved;
      for (const at::Tensor& t : value->toTensorVector()) resolved.push_back(t.resolve_neg());
      *value = std::move(resolved);
    }
  }
  op.callBoxed(stack);
}

}  // namespace

void install_gate(torch::Library& m, const char* name, bool mutates) {
  using Key = c10::DispatchKey;
  for (const Key key :
       {Key::AutogradCPU, Key::AutogradCUDA, Key::AutogradMPS, Key::AutogradMeta, Key::AutogradXPU, Key::AutogradXLA,
        Key::AutogradHPU, Key::AutogradMTIA, Key::AutogradLazy, Key::AutogradPrivateUse1, Key::AutogradOther}) {
    m.impl(name, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<gate>()));
  }
  if (!mutates) return;
  m.impl(name, torch::dispatch(Key::ADInplaceOrView, torch::CppFunction::makeFromBoxedFunction<bump_versions>()));
  m.impl(name, torch::dispatch(Key::Negative, torch::CppFunction::makeFromBoxedFunction<resolve_negatives>()));
  // No op that writes takes a complex tensor. Falling through lets the host function refuse one with a clear message.
  m.impl(name, torch::dispatch(Key::Conjugate, torch::CppFunction::makeFallthrough()));
}

// For ops that Python declares, none of which mutates.
TORCH_LIBRARY_FRAGMENT(_brotensor, m) {
  m.def("install_gate(str name) -> ()", [](std::string name) {
    static auto* gates = new torch::Library(torch::Library::FRAGMENT, "brotensor", std::nullopt, __FILE__, __LINE__);
    install_gate(*gates, name.c_str(), false);
  });
}

}  // namespace bt
