// An argument that is an input, an earlier call's result or a view of such a result varies from one replay to the next.
// Every other is kept, a tensor by reference, so a weight that is written in place is read as it then is. Hence the
// recorded code may compute only with our ops, and the inputs must keep their shapes.
#include "host/recording.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/custom_class.h>
#include <torch/library.h>

namespace bt {
namespace {

using at::Tensor;
using torch::jit::Stack;

// Where a tensor comes from. The slots are the inputs, and then the results in their order.
struct Source {
  size_t slot;
  bool is_view = false;
  c10::DimVector sizes = {}, strides = {};
  int64_t offset = 0;

  Tensor in(const std::vector<Tensor>& slots) const {
    return is_view ? slots[slot].as_strided(sizes, strides, offset) : slots[slot];
  }
};

struct RecordedCall {
  c10::OperatorHandle op;
  Stack arguments;                                 // None for those that vary
  std::vector<std::pair<size_t, Source>> varying;  // by their position
  std::vector<size_t> last_uses = {};              // the slots that nothing later reads
};

class Recording;
thread_local Recording* active_recording = nullptr;

class Recording : public torch::CustomClassHolder {
 public:
  void start(std::vector<Tensor> inputs) {
    TORCH_INTERNAL_ASSERT(!active_recording && calls_.empty());
    input_count_ = inputs.size();
    slots_ = std::move(inputs);
    active_recording = this;
  }

  // It must follow start(), with no output if the code failed.
  void stop(std::optional<Tensor> output) {
    active_recording = nullptr;
    if (output) output_ = source_of(*output).value();
    std::vector<bool> is_read_later(slots_.size());
    if (output_) is_read_later[output_->slot] = true;
    for (auto call = calls_.rbegin(); call != calls_.rend(); ++call) {
      for (const auto& [position, source] : call->varying) {
        if (!is_read_later[source.slot]) call->last_uses.push_back(source.slot);
        is_read_later[source.slot] = true;
      }
    }
    slots_.clear();
  }

  Tensor replay(std::vector<Tensor> slots) const {
    TORCH_INTERNAL_ASSERT(output_ && slots.size() == input_count_);
    const at::AutoDispatchBelowAutograd no_gate;
    Stack stack;
    for (const RecordedCall& call : calls_) {
      stack = call.arguments;
      for (const auto& [position, source] : call.varying) stack[position] = source.in(slots);
      call.op.callBoxed(stack);
      for (c10::IValue& result : stack) slots.push_back(std::move(result).toTensor());
      for (const size_t slot : call.last_uses) slots[slot].reset();
    }
    return output_->in(slots);
  }

  void add(const c10::OperatorHandle& op, Stack* stack, c10::function_ref<void()> run) {
    RecordedCall call = {op, torch::jit::last(stack, op.schema().arguments().size()).vec(), {}};
    for (size_t i = 0; i < call.arguments.size(); ++i) {
      if (!call.arguments[i].isTensor()) continue;
      if (std::optional<Source> source = source_of(call.arguments[i].toTensor())) {
        call.varying.emplace_back(i, *std::move(source));
        call.arguments[i] = c10::IValue();
      }
    }
    // What the op calls in its turn is a part of it.
    active_recording = nullptr;
    run();
    active_recording = this;
    for (const c10::IValue& result : torch::jit::last(stack, op.schema().returns().size()))
      slots_.push_back(result.toTensor());
    calls_.push_back(std::move(call));
  }

 private:
  std::optional<Source> source_of(const Tensor& t) const {
    for (size_t slot = slots_.size(); t.defined() && slot-- > 0;) {
      if (t.is_same(slots_[slot])) return Source{slot};
      if (slot >= input_count_ && t.is_alias_of(slots_[slot]))
        return Source{slot, true, c10::DimVector(t.sizes()), c10::DimVector(t.strides()), t.storage_offset()};
    }
    return std::nullopt;
  }

  size_t input_count_ = 0;
  std::vector<Tensor> slots_;  // while recording
  std::vector<RecordedCall> calls_;
  std::optional<Source> output_;
};

}  // namespace

void run_and_record(const c10::OperatorHandle& op, Stack* stack, c10::function_ref<void()> run) {
  if (active_recording) return active_recording->add(op, stack, run);
  run();
}

TORCH_LIBRARY_FRAGMENT(_brotensor, m) {
  m.class_<Recording>("Recording")
      .def(torch::init<>())
      .def("start", &Recording::start)
      .def("stop", &Recording::stop)
      .def("replay", &Recording::replay);
}

}  // namespace bt
