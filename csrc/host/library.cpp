#include "host/library.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "host/gate.h"
#include "host/gpu_launch.h"
#include "host/recording.h"
#include "host/settings.h"

namespace bt {
namespace {

using BoxedArguments = c10::ArrayRef<c10::IValue>;

// The dispatcher lets None through for a required tensor. The checks for optional tensors would take it for an absent
// one.
void refuse_none(const c10::FunctionSchema& schema, BoxedArguments values) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].isTensor() || values[i].toTensor().defined()) continue;
    const c10::Argument& argument = schema.arguments()[i];
    TORCH_CHECK(argument.type()->kind() != c10::TypeKind::TensorType, schema.name(), ": ", argument.name(),
                " must be a tensor, got None");
  }
}

// The kernel that is registered for a device. Every call that is not fake passes through it to the host function.
class BackendKernel final : public c10::OperatorKernel {
 public:
  BackendKernel(c10::KernelFunction host, c10::DeviceType device) : host_(std::move(host)), device_(device) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    refuse_none(schema, torch::jit::last(stack, schema.arguments().size()));
    run_and_record(op, stack, [&] { run(op, keys, stack); });
  }

 private:
  void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    // Metal builds a kernel at its first launch, and may refuse it. The op's reference, which Python registers as
    // the kernel of last resort, then takes the call.
    if (device_ == c10::DeviceType::CUDA || !gpu::has_backend(device_)) return host_.callBoxed(op, keys, stack);
    torch::jit::Stack arguments = *stack;
    try {
      host_.callBoxed(op, keys, stack);
    } catch (const gpu::KernelUnavailable& error) {
      fallback_cause() = error.what();
      *stack = std::move(arguments);
      op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
    }
  }

  c10::KernelFunction host_;
  c10::DeviceType device_;
};

}  // namespace

void define_op(torch::Library& m, const char* text, std::vector<at::Tag> tags, torch::CppFunction fake,
               c10::KernelFunction host) {
  c10::FunctionSchema schema = torch::schema(text);
  const std::string name = c10::toString(schema.operator_name());
  const bool mutates = schema.is_mutable();
  tags.push_back(at::Tag::pt2_compliant_tag);
  m.def(std::move(schema), std::as_const(tags));

  m.impl(name.c_str(), torch::dispatch(c10::DispatchKey::Meta, std::move(fake)));
  register_for_back_ends(m, name.c_str(), host);
  install_gate(m, name.c_str(), mutates);
}

void register_for_back_ends(torch::Library& m, const char* name, const c10::KernelFunction& host) {
  constexpr c10::DispatchKey kBuilt[] = {
      c10::DispatchKey::CPU,
#if defined(BT_WITH_CUDA)
      c10::DispatchKey::CUDA,
#endif
#if defined(BT_WITH_MPS)
      c10::DispatchKey::MPS,
#endif
  };
  for (const c10::DispatchKey key : kBuilt) {
    auto kernel = std::make_unique<BackendKernel>(host, c10::dispatchKeyToDeviceType(key));
    m.impl(name, torch::dispatch(key, torch::CppFunction::makeFromBoxedFunctor(std::move(kernel))));
  }
}

}  // namespace bt

// Each family adds its ops in a fragment.
TORCH_LIBRARY(brotensor, m) { (void)m; }
