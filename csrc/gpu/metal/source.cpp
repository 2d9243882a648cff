#include "gpu/metal/source.h"

#include <set>
#include <sstream>

namespace bt::gpu {
namespace {

// Metal compiles a string, with no include path. Headers that are not embedded belong to other back ends.
void write_inlined(std::string_view text, std::set<std::string_view>& seen, std::ostream& out) {
  constexpr std::string_view kInclude = "#include \"";
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(min(line.size() + 1, text.size()));
    if (line.starts_with(kInclude)) {
      const std::string_view path = line.substr(kInclude.size(), line.rfind('"') - kInclude.size());
      if (seen.insert(path).second) write_inlined(embedded_header(path), seen, out);
    } else if (line != "#pragma once") {
      out << line << '\n';
    }
  }
}

}  // namespace

std::string metal_source(const Kernel& kernel, bool error_log) {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  const std::string_view file = kernel.file;
  std::set<std::string_view> seen;
  write_inlined(kernel.text ? kernel.text : embedded_header(file.substr(file.rfind("csrc/") + 5)), seen, out);

  out << "namespace bt {\nnamespace gpu {\ntypedef " << kernel.name << " Launched;\n}\n}\n"
      << "using namespace bt;\n"
      << "static_assert(sizeof(gpu::Launched::Params) == " << kernel.params_bytes << ", \"the host's layout\");\n"
      << "kernel void entry(\n    constant gpu::Launched::Params& params [[buffer(0)]],\n";
  const size_t count = kernel.buffers.size();
  for (size_t i = 1; i <= count; ++i) {
    const BufferType& type = kernel.buffers[i - 1];
    out << "    device " << (type.written ? "" : "const ") << type.element << "* buffer" << i << " [[buffer(" << i
        << ")]],\n";
  }
  out << "    constant i64& first_block [[buffer(" << count + 1 << ")]],\n";
  if (error_log) out << "    device gpu::ErrorLog* errors [[buffer(" << count + 2 << ")]],\n";
  out << "    u32 block [[threadgroup_position_in_grid]],\n"
      << "    u32 rank [[thread_position_in_threadgroup]]) {\n"
      << "  threadgroup gpu::Launched::Shared shared;\n"
      << "  const gpu::Place at = {first_block + i64(block), int(rank), " << (error_log ? "errors" : "nullptr")
      << "};\n"
      << "  gpu::Launched::run(at, shared, params";
  for (size_t i = 1; i <= count; ++i) out << ", buffer" << i;
  out << ");\n}\n";
  return out.str();
}

}  // namespace bt::gpu
