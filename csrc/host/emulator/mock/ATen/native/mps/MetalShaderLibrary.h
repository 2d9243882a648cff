// Stands in for the part of torch's header that the Metal launcher uses. It reads the entry point from the
// source string, insists that exactly its buffers are bound, and then runs the kernel in the emulator.
#pragma once
#include <ATen/core/TensorBase.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gpu/emulator/machine.h"

namespace at::native::mps {
inline namespace mock {

struct MockState {
  std::string refused;             // a source that holds this text does not compile
  std::vector<std::string> calls;  // since Python last took them
};

MockState& mock_state();

class MetalKernelFunction {
 public:
  explicit MetalKernelFunction(const std::string& source);
  uint64_t getMaxThreadsPerThreadgroup() const { return 256; }
  uint64_t getThreadExecutionWidth() const { return 32; }
  void runCommandBlock(std::function<void(void)> block);
  void startEncoding();
  void setArg(unsigned index, const at::TensorBase& tensor);
  void setArg(unsigned index, const void* data, uint64_t size);
  void setErrorBufferIndex(unsigned index);
  void dispatch(uint64_t threads, std::optional<uint64_t> group = std::nullopt);

 private:
  struct Bound {
    std::string space;
    bt::gpu::emulator::Buffer buffer;
    std::vector<bt::i64> copy;
  };

  void bind(unsigned index, Bound bound, const std::string& description);
  const Bound& named(const std::string& name, const std::string& space) const;

  std::string kernel_;
  size_t params_bytes_;
  std::map<std::string, unsigned> declared_;
  std::vector<std::string> passed_;
  std::map<unsigned, Bound> bound_;
  bool in_block_ = false, encoding_ = false;
};

class DynamicMetalShaderLibrary {
 public:
  explicit DynamicMetalShaderLibrary(const std::string& source);
  std::shared_ptr<MetalKernelFunction> getKernelFunction(const std::string& name);

 private:
  std::string source_;
};

}  // namespace mock
}  // namespace at::native::mps
