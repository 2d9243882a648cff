// What tests drive the emulator with, in torch.ops._brotensor.
#include <ATen/native/mps/MetalShaderLibrary.h>
#include <torch/library.h>

#include "gpu/emulator/probes_gpu.h"
#include "gpu/entries.h"
#include "gpu/metal/source.h"
#include "host/emulator/buffers.h"
#include "host/metal/backend.h"
#include "host/settings.h"

namespace bt::gpu {
namespace {

using at::native::mps::mock_state;
using Names = std::vector<std::string>;

void launch_emulated(const Launch& launch) {
  emulator::Grid grid = {launch.kernel.name, 0, launch.blocks, launch.kernel.threads, launch.params, {}};
  for (size_t i = 0; i < launch.tensors.size(); ++i) {
    grid.buffers.push_back(launch.tensors[i] ? emulator::extent(*launch.tensors[i], launch.address(i))
                                             : emulator::Buffer{});
  }
  emulator::run(grid);
}

// Sends CPU tensors to the GPU kernels: "direct", through the "metal" launcher and its mock, or not at all
// ("off").
void emulate(std::string_view how, bool reversed) {
  TORCH_CHECK(how == "off" || how == "direct" || how == "metal", "cannot emulate ", how);
  set_backend(c10::DeviceType::CPU, how == "off" ? nullptr : how == "direct" ? launch_emulated : launch_on_metal);
  emulator::set_reversed(reversed);
  mock_state().calls.clear();
}

// Has emulated calls choose their routes as on a CUDA card of this compute capability, or with 0, as on any other GPU.
void emulate_cuda(int64_t capability) {
  static int answer;
  answer = int(capability);
  set_cuda_capability(c10::DeviceType::CPU, [](c10::DeviceIndex) { return answer; });
}

const Kernel& kernel_named(std::string_view name) {
  for (const Kernel* kernel : all_kernels()) {
    if (name == kernel->name) return *kernel;
  }
  TORCH_CHECK(false, "no kernel is named ", name);
}

Names kernel_names() {
  Names names;
  for (const Kernel* kernel : all_kernels()) names.push_back(kernel->name);
  return names;
}

Names take_launched() {
  const std::set<std::string> names = emulator::take_launched();
  return {names.begin(), names.end()};
}

void probe(std::string_view name, int64_t blocks, int64_t variant, const at::Tensor& in, const at::Tensor& out) {
  const ProbeParams p = {int(variant)};
  submit({kernel_named(name), blocks, &p, {&in, &out}});
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(_brotensor, m) {
  m.def("emulate(str how, bool reversed) -> ()", emulate);
  m.def("emulate_cuda(int capability) -> ()", emulate_cuda);
  m.def("kernel_names() -> str[]", kernel_names);
  m.def("adopt_emulated(str library) -> ()", [](std::string library) { Entry::adopt(library.c_str()); });
  m.def("take_launched() -> str[]", take_launched);
  m.def("probe(str name, int blocks, int variant, Tensor source, Tensor(a!) out) -> ()", probe);
  m.def("metal_source(str name, bool error_log) -> str",
        [](std::string_view name, bool error_log) { return metal_source(kernel_named(name), error_log); });
  m.def("take_metal_calls() -> str[]", [] { return std::exchange(mock_state().calls, {}); });
  m.def("refuse_metal(str text) -> ()", [](std::string_view text) { mock_state().refused = text; });
}

}  // namespace bt::gpu
