// Memory-bound: no AVX-512 build.
#include "ops/image/rearrange.h"

#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

// The inner dimensions become one table of offsets, so the loop that copies has no index arithmetic.
template <typename T>
void rearrange_as(const RearrangeParams& p, const T* from, T* to) {
  constexpr i64 kLongest = 2048;
  int inner = 0;
  i64 block = 1, blocks = 1;
  while (inner < 6 && block * p.size[inner] <= (block < 32 ? 16 : 1) * kLongest) block *= p.size[inner++];
  for (int d = inner; d < 6; ++d) blocks *= p.size[d];
  const Scratch<i64> table(block);
  table[0] = 0;
  for (i64 d = 0, known = 1; d < inner; known *= p.size[d++]) {
    for (i64 i = known; i < known * p.size[d]; ++i) table[i] = table[i - known] + p.stride[d];
  }
  parallel_for(blocks, block, [&](i64 begin, i64 end) {
    const i64 *offsets = table, count = block;
    for (i64 b = begin; b < end; ++b) {
      const T* __restrict source = from;
      T* __restrict target = to + b * count;
      for (i64 d = inner, rest = b; d < 6; rest /= p.size[d++]) source += rest % p.size[d] * p.stride[d];
      _Pragma("GCC unroll 8") for (i64 i = 0; i < count; ++i) target[i] = source[offsets[i]];
    }
  });
}

}  // namespace

void rearrange(const RearrangeParams& p, const void* from, void* to) {
  const auto run = [&]<typename T>(T) { rearrange_as(p, static_cast<const T*>(from), static_cast<T*>(to)); };
  if (p.element_bytes == 2) {
    run(u16());
  } else if (p.element_bytes == 4) {
    run(u32());
  } else {
    run(u64());
  }
}

}  // namespace bt::cpu::BT_ISA
