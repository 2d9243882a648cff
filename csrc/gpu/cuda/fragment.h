// gpu/host_fragment.h in PTX. sm_75 has half the depth in float16, no product in bfloat16, and no asynchronous copy.
#pragma once

namespace bt::gpu {

BT_FN int fragment_row(Place at) { return lane_of(at) >> 2; }
BT_FN int fragment_column(Place at) { return (at.rank & 3) * 2; }
BT_FN int far_row_mate() { return 2; }
BT_FN int lane_holding(int row, int column) { return 4 * row + column / 2; }
BT_FN bool mma_transposes_right() { return true; }
BT_FN bool has_load_matrices() { return true; }
BT_FN void touch_shared(const void*, int) {}

BT_FN u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

#define BT_MMA_16x8x16(type, c, a, b)                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"((c)[0]), "+f"((c)[1]), "+f"((c)[2]), "+f"((c)[3])               \
      : "r"((a)[0]), "r"((a)[1]), "r"((a)[2]), "r"((a)[3]), "r"((b)[0]), "r"((b)[1]))

BT_FN void mma(Place at, Sums& sums, Sums left, RightFragment<float> right) { mma_by_shuffles(at, sums, left, right); }

BT_FN void mma([[maybe_unused]] Place at, Sums& sums, Fragment<bf16> left, RightFragment<bf16> right) {
#if __CUDA_ARCH__ >= 800
  BT_MMA_16x8x16("bf16", sums.v, left.pair, right.held.pair);
  BT_MMA_16x8x16("bf16", sums.v + 4, left.pair, right.held.pair + 2);
#else
  mma_by_shuffles(at, sums, left, right);
#endif
}

BT_FN void mma(Place, Sums& sums, Fragment<f16> left, RightFragment<f16> right) {
#if __CUDA_ARCH__ >= 800
  BT_MMA_16x8x16("f16", sums.v, left.pair, right.held.pair);
  BT_MMA_16x8x16("f16", sums.v + 4, left.pair, right.held.pair + 2);
#else
  BT_UNROLL
  for (int quarter = 0; quarter < 4; ++quarter) {
    float* c = sums.v + quarter / 2 * 4;
    const u32* a = left.pair + quarter % 2 * 2;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(right.held.pair[quarter]));
  }
#endif
}

BT_FN void load_matrices(u32* pairs, const void* row, bool transposed) {
  if (transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

BT_FN void copy_async(void* to, const void* from, bool present) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, absent; }" ::"r"(
          shared_address(to)),
      "l"(from), "r"(u32(present))
      : "memory");
#else
  *static_cast<Words*>(to) = present ? *static_cast<const Words*>(from) : Words{};
#endif
}

BT_FN void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

}  // namespace bt::gpu
