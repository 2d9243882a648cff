// What tests drive the emulator with, in torch.ops._brotensor.
#include <ATen/native/mps/MetalShaderLibrary.h>
#include <torch/library.h>

#include "gpu/emulator/probes_gpu.h"
#include "gpu/emulator/traffic.h"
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

constexpr Backend kDirect = {.launch = launch_emulated, .shared_bytes = kMaxSharedBytes, .may_wait = false};
const Backend* emulated;

// Sends CPU tensors to the GPU kernels: "direct", as to a CUDA card, through the "metal" launcher and its mock, the
// same with an "unknown" layout of matrices, or not at all ("off").
void emulate(std::string_view how, bool reversed) {
  using emulator::Matrices;
  static const Backend unknown = kMetal;
  const std::map<std::string_view, std::pair<const Backend*, Matrices>> ways = {
      {"off", {nullptr, Matrices::nvidia}},
      {"direct", {&kDirect, Matrices::nvidia}},
      {"metal", {&kMetal, Matrices::apple}},
      {"unknown", {&unknown, Matrices::unknown}}};
  TORCH_CHECK(ways.contains(how), "cannot emulate ", how);
  set_backend(c10::DeviceType::CPU, emulated = ways.at(how).first);
  emulator::set_matrices(ways.at(how).second);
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

void count(std::string_view what) {
  using emulator::Counting;
  TORCH_CHECK(what == "off" || what == "blocks" || what == "accesses", "cannot count ", what);
  emulator::counting = what == "off" ? Counting::off : what == "blocks" ? Counting::blocks : Counting::accesses;
}

c10::Dict<std::string, std::vector<int64_t>> take_traffic() {
  c10::Dict<std::string, std::vector<int64_t>> counts;
  for (const auto& [kernel, t] : emulator::take_traffic())
    counts.insert(kernel, std::vector<int64_t>{t.blocks, t.bytes, t.sectors, t.bank_conflicts});
  return counts;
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
  m.def("block_of(str name) -> (int threads, int shared_bytes)", [](std::string_view name) {
    return std::tuple<int64_t, int64_t>(kernel_named(name).threads, kernel_named(name).shared_bytes);
  });
  m.def("count(str what) -> ()", count);
  m.def("take_traffic() -> Dict(str, int[])", take_traffic);
  m.def("adopt_emulated(str library) -> ()", [](std::string library) { Entry::adopt(library.c_str()); });
  m.def("take_launched() -> str[]", take_launched);
  m.def("probe(str name, int blocks, int variant, Tensor source, Tensor(a!) out) -> ()", probe);
  m.def("check_layout(str name, Tensor(a!) faults) -> ()", [](std::string_view name, const at::Tensor& faults) {
    const int reports = 0;  // all its params. Its header would list the kernel a second time.
    emulated->launch({kernel_named(name), 1, &reports, {&faults}});
  });
  m.def("metal_source(str name, bool error_log) -> str",
        [](std::string_view name, bool error_log) { return metal_source(kernel_named(name), error_log); });
  m.def("take_metal_calls() -> str[]", [] { return std::exchange(mock_state().calls, {}); });
  m.def("refuse_metal(str text) -> ()", [](std::string_view text) { mock_state().refused = text; });
}

}  // namespace bt::gpu
