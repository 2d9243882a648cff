// The matrix tile: 16 x 16, held by a warp, fed from shared memory, summed in float32. Tile<T> has
//
//   Left, Right, RightTransposed   operands: load(at, operand, corner, pitch)
//   Sum                            zero(sum), multiply_add(sum, left, right), store(at, sum, corner, pitch)
//   RowScale                       load(at, scale, scratch, factor), scale_rows(sum, scale)
//
// All lanes make each call together. A corner is 32-byte aligned and a pitch is a multiple of 16 bytes. An
// operand may be read as late as multiply_add. For a RowScale, lanes 2r and 2r + 1 both pass row r's factor,
// and `scratch`, 256 floats of the warp's own, is free again on return.
#pragma once
#include "gpu/memory.h"

namespace bt {
namespace gpu {

BT_CONST int kTile = 16;

// Plain FMAs, for float32 and wherever there is no matrix unit. A lane sums two rows by four columns.
template <typename T>
struct FmaTile {
  template <int kRole>
  struct View {
    BT_SHARED const T* first;  // of this lane's rows or columns
    int across, along;         // steps to the next of those, and along the depth
  };
  typedef View<0> Left;
  typedef View<1> Right;
  typedef View<2> RightTransposed;
  struct Sum {
    float v[2][4];
  };
  struct RowScale {
    float factor[2];
  };

  static BT_FN int row(Place at) { return lane_of(at) / 4 * 2; }
  static BT_FN int column(Place at) { return lane_of(at) % 4 * 4; }

  template <int kRole>
  static BT_FN void load(Place at, BT_LOCAL View<kRole>& view, BT_SHARED const T* corner, int pitch) {
    touch_tile(corner, pitch * int(sizeof(T)), kTile * int(sizeof(T)));
    view.across = kRole == 1 ? 1 : pitch;
    view.along = kRole == 1 ? pitch : 1;
    view.first = corner + (kRole == 0 ? row(at) : column(at)) * view.across;
  }

  static BT_FN void zero(BT_LOCAL Sum& sum) {
    BT_UNROLL
    for (int i = 0; i < 8; ++i) sum.v[i / 4][i % 4] = 0.0f;
  }

  template <int kRole>
  static BT_FN void multiply_add(BT_LOCAL Sum& sum, BT_LOCAL const Left& a, BT_LOCAL const View<kRole>& b) {
    BT_UNROLL
    for (int k = 0; k < kTile; ++k) {
      BT_UNROLL
      for (int i = 0; i < 8; ++i) {
        sum.v[i / 4][i % 4] +=
            widen(T(a.first[i / 4 * a.across + k])) * widen(T(b.first[i % 4 * b.across + k * b.along]));
      }
    }
  }

  static BT_FN void store(Place at, BT_LOCAL const Sum& sum, BT_SHARED float* corner, int pitch) {
    touch_tile(corner, pitch * 4, kTile * 4);
    BT_UNROLL
    for (int i = 0; i < 8; ++i) corner[(row(at) + i / 4) * pitch + column(at) + i % 4] = sum.v[i / 4][i % 4];
  }

  static BT_FN void load(Place at, BT_LOCAL RowScale& scale, BT_SHARED float*, float factor) {
    BT_UNROLL
    for (int r = 0; r < 2; ++r)
      scale.factor[r] = math::from_bits(shuffle_bits(math::bits_of(factor), 2 * (row(at) + r)));
  }

  static BT_FN void scale_rows(BT_LOCAL Sum& sum, BT_LOCAL const RowScale& scale) {
    BT_UNROLL
    for (int i = 0; i < 8; ++i) sum.v[i / 4][i % 4] *= scale.factor[i / 4];
  }
};

template <typename T>
struct TileFor {
  typedef FmaTile<T> type;
};

template <typename T>
using Tile = typename TileFor<T>::type;

// A row of kColumns in shared memory, padded by 16 bytes so that a tile's rows fall in different banks.
template <typename T, int kColumns>
struct Pitch {
  BT_CONST int value = kColumns + 16 / sizeof(T);
};

// Writes a fetched pack to shared memory as T, at a column that is a multiple of eight.
template <typename T>
BT_FN void stage(BT_SHARED T* to, RawPack raw, DType dtype) {
  raw = convert(raw, dtype, DTypeOf<T>::value);
  BT_UNROLL
  for (int part = 0; part < int(sizeof(T)) / 2; ++part) ((BT_SHARED Words*)to)[part] = words_of(raw, part);
}

// Hands a sum to the lanes: lane i gets row i / 2, from column 8 (i % 2). `scratch` is as for a RowScale.
template <typename T>
BT_FN Pack sum_to_lanes(Place at, BT_LOCAL const typename Tile<T>::Sum& sum, BT_SHARED float* scratch) {
  Tile<T>::store(at, sum, scratch, kTile);
  warp_barrier();
  Pack pack;
  BT_UNROLL
  for (int i = 0; i < kPack; ++i) pack.v[i] = scratch[lane_of(at) * kPack + i];
  warp_barrier();
  return pack;
}

}  // namespace gpu
}  // namespace bt

#if defined(__CUDACC__)
#include "gpu/cuda/tile.h"
#elif defined(__METAL_VERSION__) || defined(BT_EMULATOR)
#include "gpu/metal/tile.h"
#endif
