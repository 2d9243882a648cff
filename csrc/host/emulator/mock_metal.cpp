#include <ATen/native/mps/MetalShaderLibrary.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>
#include <sstream>

#include "host/emulator/buffers.h"

namespace at::native::mps {
inline namespace mock {
namespace {

// The text between the last `before` and the next `after`.
std::string between(const std::string& text, const std::string& before, const std::string& after) {
  const size_t start = text.rfind(before) + before.size();
  return text.substr(start, text.find(after, start) - start);
}

}  // namespace

MockState& mock_state() {
  static MockState state;
  return state;
}

DynamicMetalShaderLibrary::DynamicMetalShaderLibrary(const std::string& source) : source_(source) {
  const std::string& refused = mock_state().refused;
  TORCH_CHECK(refused.empty() || source.find(refused) == std::string::npos, "the mock refuses ", refused);
  TORCH_CHECK(std::all_of(source.begin(), source.end(), [](unsigned char c) { return c < 128; }),
              "the source is not ASCII");
}

std::shared_ptr<MetalKernelFunction> DynamicMetalShaderLibrary::getKernelFunction(const std::string& name) {
  TORCH_CHECK(source_.find("kernel void " + name + "(") != std::string::npos, "no function is named ", name);
  return std::make_shared<MetalKernelFunction>(source_);
}

MetalKernelFunction::MetalKernelFunction(const std::string& source)
    : kernel_(between(source, "typedef ", " Launched;")),
      params_bytes_(std::stoul(between(source, "Params) == ", ","))) {
  std::istringstream entry(between(source, "kernel void ", "{"));
  for (std::string word, previous; entry >> word; previous = word) {
    if (word.starts_with("[[buffer(")) declared_[previous] = std::stoul(word.substr(9));
  }
  std::istringstream call(between(source, "::run(at, shared, params,", ")"));
  for (std::string name; std::getline(call, name, ',');) passed_.push_back(name.substr(1));
}

void MetalKernelFunction::runCommandBlock(std::function<void(void)> block) {
  in_block_ = true;
  const auto leave = c10::make_scope_exit([this] { in_block_ = encoding_ = false; });
  block();
}

void MetalKernelFunction::startEncoding() {
  TORCH_CHECK(in_block_, "startEncoding outside runCommandBlock");
  encoding_ = true;
  bound_.clear();
  mock_state().calls.push_back("encode " + kernel_);
}

void MetalKernelFunction::bind(unsigned index, Bound bound, const std::string& description) {
  TORCH_CHECK(encoding_, "an argument is set before startEncoding");
  TORCH_CHECK(index < 31 && bound_.emplace(index, std::move(bound)).second, "buffer ", index,
              " is out of range or bound twice");
  mock_state().calls.push_back(c10::str(index, ": ", description));
}

void MetalKernelFunction::setArg(unsigned index, const at::TensorBase& tensor) {
  TORCH_CHECK(tensor.numel() > 0, "an empty tensor has no Metal buffer");
  const int64_t offset = tensor.storage_offset() * tensor.element_size();
  char* start = static_cast<char*>(const_cast<void*>(tensor.storage().data()));
  bind(index, {"device", bt::gpu::emulator::extent(tensor, start + offset), {}},
       c10::str("tensor ", tensor.sizes(), " at byte ", offset));
}

void MetalKernelFunction::setArg(unsigned index, const void* data, uint64_t size) {
  TORCH_CHECK(size > 0 && size <= 4096, "setBytes takes 1 to 4096 bytes");
  std::vector<bt::i64> copy((size + 7) / 8);
  std::memcpy(copy.data(), data, size);
  bind(index, {"constant", {nullptr, bt::i64(size)}, std::move(copy)}, "bytes");
}

void MetalKernelFunction::setErrorBufferIndex(unsigned index) { bind(index, {"errors", {}, {}}, "errors"); }

const MetalKernelFunction::Bound& MetalKernelFunction::named(const std::string& name, const std::string& space) const {
  const auto found = bound_.find(declared_.at(name));
  TORCH_CHECK(found != bound_.end() && found->second.space == space, name, " is not bound to ", space, " memory");
  return found->second;
}

void MetalKernelFunction::dispatch(uint64_t threads, std::optional<uint64_t> group) {
  TORCH_CHECK(group && *group <= getMaxThreadsPerThreadgroup() && threads % *group == 0,
              "the grid is not whole groups");
  TORCH_CHECK(threads > 0 && threads <= UINT32_MAX, "a grid has 1 to 2^32 - 1 threads");
  TORCH_CHECK(bound_.size() == declared_.size(), bound_.size(), " buffers are bound for ", declared_.size());
  mock_state().calls.push_back(c10::str("dispatch ", threads, " threads in groups of ", *group));
  const Bound& params = named("params", "constant");
  TORCH_CHECK(size_t(params.buffer.bytes) == params_bytes_, "the params have the wrong size");
  named("errors", "errors");
  bt::gpu::emulator::Grid grid = {kernel_.c_str(),           named("first_block", "constant").copy.at(0),
                                  bt::i64(threads / *group), int(*group),
                                  params.copy.data(),        {}};
  for (const std::string& name : passed_) grid.buffers.push_back(named(name, "device").buffer);
  bt::gpu::emulator::run(grid);
}

}  // namespace mock
}  // namespace at::native::mps
