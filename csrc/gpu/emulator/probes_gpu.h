// Kernels that test the GPU layer itself. ProbeFaults is wrong on purpose, in ways that the emulator must
// catch.
#pragma once
#include "common/philox.h"
#include "gpu/collectives.h"
#include "gpu/tile.h"

namespace bt {
namespace gpu {

struct ProbeParams {
  int variant;
};

// out[block] = the sum of the block's 128 inputs, and out[blocks] collects all of them if `variant` is that
// index.
struct ProbeSum {
  typedef ProbeParams Params;
  BT_CONST int kThreads = 128;
  struct Shared {
    float slots[kThreads / kWarp];
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const float* in,
                        BT_GLOBAL float* out) {
    const float sum = reduce_block<Sum, kThreads>(at, shared.slots, float(in[at.block * kThreads + at.rank]));
    if (at.rank != 0) return;
    out[at.block] = sum;
    if (p.variant > 0) global_add(out + p.variant, sum);
  }
};

// (key, counter's lower half, upper half) to four words.
struct ProbePhilox {
  typedef ProbeParams Params;
  typedef NoShared Shared;
  BT_CONST int kThreads = 32;

  static BT_FN void run(Place at, BT_SHARED Shared&, BT_CONSTANT Params&, BT_GLOBAL const i64* in, BT_GLOBAL i64* out) {
    const PhiloxBlock block = philox(u64(in[0]), u64(in[1]), u64(in[2]));
    BT_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (at.rank == i) out[i] = block.word[i];
    }
  }
};

// Without a fault, out[i] = in[63 - i].
struct ProbeFaults {
  typedef ProbeParams Params;
  BT_CONST int kThreads = 64;
  BT_CONST DType kFragments = kF16;
  enum Fault {
    kNone,
    kMissingBarrier,
    kUnwrittenShared,
    kDivergentBarrier,
    kTwoBarriers,
    kDivergentShuffle,
    kMisalignedRow,
    kDivergentProduct,
    kUndeclaredProduct,
    kMissingWait,
    kBankConflict,
    kScatteredLoad,
    kPastTheEnd,
    kMisalignedLoad
  };
  struct Shared {
    Tile<f16, kFragment, 64> tile;
    float values[kThreads];
  };

  static BT_FN void run(Place at, BT_SHARED Shared& shared, BT_CONSTANT Params& p, BT_GLOBAL const float* in,
                        BT_GLOBAL float* out) {
    const int fault = p.variant;
    if (fault != kUnwrittenShared || at.rank != 5) shared.values[at.rank] = in[at.rank];
    if (fault == kDivergentBarrier && at.rank >= 32) return;
    if (fault == kTwoBarriers && at.rank >= 32) {
      barrier();
    } else if (fault != kMissingBarrier) {
      barrier();
    }
    if (fault == kDivergentShuffle && at.rank % 2) shuffle_xor(1.0f, 2);

    const int chunk = fault == kScatteredLoad ? at.rank % 8 * 2 : at.rank % 16;
    copy_async(shared.tile.bytes + 16 * at.rank, in + 4 * chunk, true);
    if (fault != kMissingWait) await_copies();
    warp_barrier();
    const int row = fault == kBankConflict ? at.rank % 4 * 8 : lane_of(at);
    Fragment<f16> left = {};
    load_matrices(left.pair, shared.tile.bytes + 16 * (warp_of(at) * kWarp + row) + (fault == kMisalignedRow ? 8 : 0),
                  false);
    Sums sums = {};
    if (fault != kDivergentProduct || at.rank % 2) mma(at, sums, left, all_ones<f16>());
    if (fault == kUndeclaredProduct) mma(at, sums, sums, all_ones<float>());

    const Span first = {fault == kPastTheEnd ? 60 : 0, 1, kPack, kF32, 1};
    const Pack pack = load(in + int(fault == kMisalignedLoad), first);
    out[at.rank] = shared.values[kThreads - 1 - at.rank] + 0.0f * pack.v[0];
  }
};

// out = in in, for a 16 x 16 matrix, as CUDA multiplies where it has no instruction for the type.
struct ProbeShuffledProduct {
  typedef ProbeParams Params;
  BT_CONST int kThreads = kWarp;
  typedef Tile<float, kFragment, kFragment> Shared;

  static BT_FN void run(Place at, BT_SHARED Shared& tile, BT_CONSTANT Params&, BT_GLOBAL const float* in,
                        BT_GLOBAL float* out) {
    const Span own = {at.rank * kPack, 1, kPack, kF32, 1};
    put_pack(tile, at.rank / 2, at.rank % 2 * kPack, load_raw(in, own));
    barrier();
    Sums sums = {};
    mma_by_shuffles(at, sums, load_left(at, tile, 0, 0), load_right(at, tile, 0, 0));
    put_fragment(at, tile, 0, 0, sums);
    barrier();
    store(out, own, take_pack(tile, at.rank / 2, at.rank % 2 * kPack));
  }
};

BT_KERNEL(ProbeShuffledProduct)
BT_KERNEL(ProbeSum)
BT_KERNEL(ProbePhilox)
BT_KERNEL(ProbeFaults)

}  // namespace gpu
}  // namespace bt
