// Serves the ops that users define. Python declares one, and compiles its generated source into libraries that hold
// only loops and kernels. The host function is here.
#include <algorithm>
#include <deque>

#include "common/symbol.h"
#include "gpu/entries.h"
#include "host/basic_pointwise.h"
#include "host/layout.h"
#include "host/library.h"
#include "host/settings.h"
#include "ops/pointwise/binary_operands.h"
#include "ops/pointwise/binary_pointwise.h"

namespace bt {
namespace {

using DTypes = std::vector<at::ScalarType>;

Tensor check_and_allocate(const Operands& operands, const Tensor& a, const Tensor& b, const DTypes& dtypes) {
  const at::ScalarType dtype = operands.promoted({"a", &a}, "b", b);
  if (std::ranges::count(dtypes, dtype) == 0) {
    std::string choices;
    for (const at::ScalarType choice : dtypes) choices += (choices.empty() ? "" : " or ") + Text(choice).text;
    operands.check.fail("a", "and b must promote to ", std::string_view(choices), ", got ", dtype);
  }
  return allocate_following(operands.like(), operands.check.broadcast("a", a.sym_sizes(), "b", b.sym_sizes()), dtype,
                            {&a, &b});
}

Tensor fake(const Tensor& a, const Tensor& b, std::string name, DTypes dtypes) {
  return check_and_allocate(Operands(name.c_str(), {{"a", &a}, {"b", &b}}), a, b, dtypes);
}

// Kernels and the dispatcher keep pointers into it, so it is never destroyed.
class UserOp final : public c10::OperatorKernel {
 public:
  UserOp(std::string name, DTypes dtypes, const cpu::PointwiseLoops& loops, std::string gpu_text, std::string no_cuda)
      : name_(std::move(name)),
        dtypes_(std::move(dtypes)),
        gpu_text_(std::move(gpu_text)),
        no_cuda_(std::move(no_cuda)),
        kernels_{loops, kernel("Pointwise<UserReal_", ">"), kernel("PointwiseMixed<UserReal_", ", float>"),
                 kernel("PointwiseMixed<UserInteger_", ", int>"), kernel("PointwiseMixed<UserInteger_", ", i64>")} {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const Tensor &a = torch::jit::peek(*stack, 0, 2).toTensor(), &b = torch::jit::peek(*stack, 1, 2).toTensor();
    const Operands operands(name_.c_str(), {{"a", &a}, {"b", &b}});
    if (operands.like().is_cuda() && !no_cuda_.empty()) {
      fallback_cause() = no_cuda_;
      return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
    }
    Tensor y = check_and_allocate(operands, a, b, dtypes_);
    run_pointwise(operands.check, kernels_, y.sizes(), {PointwiseArg(y)}, {PointwiseArg(a), PointwiseArg(b)}, {});
    torch::jit::drop(*stack, 2);
    stack->emplace_back(std::move(y));
  }

 private:
  // Every pointwise kernel has the same block size and buffers, so those of Add serve.
  const gpu::Kernel* kernel(const char* before, const char* after) {
    const gpu::Kernel& model = *if_listed<gpu::Pointwise<Add>>();
    const char* name = kernel_names_.emplace_back(before + name_ + after).c_str();
    gpu::Kernel& made = gpu_kernels_.emplace_back(name, "", model.threads, model.params_bytes, model.shared_bytes,
                                                  model.fragments, model.buffers);
    made.text = gpu_text_.c_str();
    return &made;
  }

  std::string name_;
  DTypes dtypes_;
  std::string gpu_text_, no_cuda_;
  std::deque<std::string> kernel_names_;
  std::deque<gpu::Kernel> gpu_kernels_;
  PointwiseKernels kernels_;
};

const cpu::PointwiseLoops& loops_in(const std::string& library) {
  return *function_in<const cpu::PointwiseLoops*()>(library.c_str(), "bt_loops")();
}

// `no_cuda` says why there is no CUDA kernel, or is empty.
void serve(std::string name, DTypes dtypes, std::string cpu_library, std::string gpu_text, std::string no_cuda) {
  static auto* m = new torch::Library(torch::Library::FRAGMENT, "brotensor", std::nullopt, __FILE__, __LINE__);
  auto op =
      std::make_unique<UserOp>(name, std::move(dtypes), loops_in(cpu_library), std::move(gpu_text), std::move(no_cuda));
  register_for_back_ends(*m, name.c_str(), c10::KernelFunction::makeFromBoxedFunctor(std::move(op)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_brotensor, m) {
  m.def("fake_user_op(Tensor a, Tensor b, str name, ScalarType[] dtypes) -> Tensor");
  m.impl("fake_user_op", torch::dispatch(c10::DispatchKey::Meta, fake));
  // These raise if a library cannot be loaded. Python asks before it declares the op.
  m.def("load_user_loops(str library) -> ()", [](std::string library) { loops_in(library); });
  m.def("adopt_for_cuda(str library) -> ()", [](std::string library) { gpu::Entry::adopt(library.c_str()); });
  m.def("serve_user_op(str name, ScalarType[] dtypes, str cpu_library, str gpu_text, str no_cuda) -> ()", serve);
}

}  // namespace bt
