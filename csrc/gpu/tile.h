// Tiles: matrices in shared memory, which are filled from global memory, and feed fragments or take their sums.
#pragma once
#include "gpu/fragment.h"
#include "gpu/memory.h"

namespace bt {
namespace gpu {

// A row is a power of two of 16-byte chunks. They are permuted by the row's number, so that the accesses in this file
// find each in another bank.
template <typename T, int kRows, int kColumns>
struct Tile {
  BT_CONST int kSize = sizeof(T), kPitch = kColumns * kSize, kChunks = kPitch / 16;
  alignas(16) u8 bytes[kRows * kPitch];

  static BT_FN int offset_of(int row, int column) {
    const int of_floats = ((row ^ (row >> 2 & 1)) & 3) << 1 | (row & 1);
    const int of_halves = kChunks >= 8 ? row & 7 : (row & 7) * kChunks >> 3;
    return row * kPitch + (column * kSize ^ ((kSize == 4 ? of_floats : of_halves) & (kChunks - 1)) << 4);
  }

  // The same, from a corner at multiples of 8. With the lane's part apart, a constant corner costs no arithmetic.
  static BT_FN int offset_of(int top, int left, int row, int column) {
    return (offset_of(row, column) ^ (left * kSize & 127)) + top * kPitch + (left * kSize & ~127);
  }
};

#define BT_TILE_TEMPLATE template <typename T, int kRows, int kColumns>
#define BT_TILE BT_SHARED Tile<T, kRows, kColumns>&

template <typename V, typename T, int kRows, int kColumns>
BT_FN BT_SHARED V* place_in(BT_TILE tile, int offset) {
  touch_shared(tile.bytes + offset, sizeof(V));
  return (BT_SHARED V*)(tile.bytes + offset);
}

// The part of a tile from row `top` on, a multiple of 8. A warp's own offset goes here and constant ones into the
// calls below, or nvcc mixes the two and works out each address anew.
BT_TILE_TEMPLATE BT_FN BT_TILE from_row(BT_TILE tile, int top) {
  return *(BT_SHARED Tile<T, kRows, kColumns>*)(tile.bytes + top * tile.kPitch);
}

// From global memory to a tile.

// The matrix that a tile is cut from. Its rows are described by a struct with the three functions of this one.
struct TileSource {
  BT_GLOBAL const void* data;
  BT_CONSTANT Operand* t;
  i64 width;
};

struct StridedRows {
  i64 first, stride;
  int count;
};

BT_FN i64 row_start(StridedRows rows, int row) { return rows.first + row * rows.stride; }
BT_FN i64 distance(StridedRows rows, int, int count) { return count * rows.stride; }  // from a row to one `count` on
// Of row top + row. `top` is a constant where that matters, and the two together do not pass a multiple of 32.
BT_FN bool has_row(StridedRows rows, int top, int row) { return top < rows.count - row; }

// Rows `first` and on of a [rows, width] matrix.
BT_FN StridedRows rows_from(BT_CONSTANT Operand& t, i64 first, i64 rows) {
  return {offset(t, first), t.stride[0], int(min(rows - first, i64(1) << 30))};
}

template <typename T>
BT_FN bool is_in_chunks(BT_CONSTANT Operand& t, i64 width) {
  const i64 all = t.stride[0] | t.stride[1] | t.stride[2] | width;
  return t.dtype == DTypeOf<T>::value && t.vectorizable && (all & (16 / sizeof(T) - 1)) == 0;
}

// Writes eight values, from a column that is a multiple of eight.
BT_TILE_TEMPLATE BT_FN void put_pack(BT_TILE tile, int row, int column, RawPack raw) {
  BT_UNROLL
  for (int part = 0; part < int(sizeof(T)) / 2; ++part)
    *place_in<Words>(tile, tile.offset_of(row, column + 4 * part)) = words_of(raw, part);
}

template <int kThreads, typename Rows, typename T, int kRows, int kColumns>
BT_FN void copy_to_tile(Place at, BT_TILE tile, TileSource from, Rows rows, i64 first) {
  const int kChunks = Tile<T, kRows, kColumns>::kChunks, kAtOnce = kThreads / kChunks;
  static_assert(kRows % kAtOnce == 0, "every thread has the same share");
  const int own_row = u32(at.rank) / kChunks, column = u32(at.rank) % kChunks * (16 / sizeof(T));
  BT_GLOBAL const T* chunk = (BT_GLOBAL const T*)from.data + (row_start(rows, own_row) + first + column);
  const bool has_column = column < int(min(from.width - first, i64(kColumns)));
  BT_UNROLL
  for (int top = 0; top < kRows; top += kAtOnce) {
    copy_async(tile.bytes + tile.offset_of(top & ~7, 0, (top & 7) + own_row, column), chunk,
               has_column && has_row(rows, top, own_row));
    chunk += distance(rows, top + own_row, kAtOnce);
  }
}

// The slow way: through the registers, kInFlight loads at a time.
template <int kThreads, int kInFlight, typename Rows, typename T, int kRows, int kColumns>
BT_OUT_OF_LINE void convert_to_tile(int rank, BT_TILE tile, TileSource from, Rows rows, i64 first) {
  const int kPacks = kColumns / kPack;
  static_assert(kRows * kPacks % (kInFlight * kThreads) == 0, "every thread has the same share");
  BT_ROLLED
  for (int done = 0; done < kRows * kPacks; done += kInFlight * kThreads) {
    const int pack = done + rank, column = pack % kPacks * kPack;
    RawPack raw[kInFlight];
    BT_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int row = (pack + i * kThreads) / kPacks;
      raw[i] = load_raw(from.data, span(*from.t, row_start(rows, row), first + column,
                                        has_row(rows, row & ~31, row & 31) ? from.width : 0));
    }
    BT_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      put_pack(tile, (pack + i * kThreads) / kPacks, column, convert(raw[i], from.t->dtype, DTypeOf<T>::value));
  }
}

// Has a block of kThreads start to fill a tile, from column `first` on. What the source lacks is not read, and becomes
// zero. The tile is ready after await_tiles(). With a kInFlight of kOnlyChunks there is no slow way, and the host must
// see to it that the source is in chunks.
BT_CONST int kOnlyChunks = 0;

template <int kThreads, int kInFlight = 1, typename Rows, typename T, int kRows, int kColumns>
BT_FN void fill_tile(Place at, BT_TILE tile, TileSource from, Rows rows, i64 first) {
  if (kInFlight == kOnlyChunks || is_in_chunks<T>(*from.t, from.width))
    return copy_to_tile<kThreads>(at, tile, from, rows, first);
  convert_to_tile<kThreads, (kInFlight > 0 ? kInFlight : 1)>(at.rank, tile, from, rows, first);
}

BT_FN void await_tiles() {
  await_copies();
  barrier();
}

// From a tile to fragments. `top` and `left` are the corner in the tile, and multiples of 16.

// Where element e of a lane's fragment lies. The quarters may trade places across the diagonal, and each may be
// transposed.
BT_TILE_TEMPLATE BT_FN int element_offset(Place at, BT_TILE tile, int top, int left, int e, bool traded,
                                          bool transposed) {
  const int down = rows_down(e), along = columns_along(e & ~1);
  const int row = fragment_row(at), column = fragment_column(at) + e % 2;
  return tile.offset_of(top + (traded ? along : down), left + (traded ? down : along), transposed ? column : row,
                        transposed ? row : column);
}

template <int kRows, int kColumns>
BT_FN Sums load_fragments(Place at, BT_SHARED Tile<float, kRows, kColumns>& tile, int top, int left, bool traded,
                          bool transposed) {
  Sums f;
  BT_UNROLL
  for (int e = 0; e < kLaneElements; e += 2) {
    const int offset = element_offset(at, tile, top, left, e, traded, transposed);
    if (transposed) {
      f.v[e] = *place_in<float>(tile, offset);
      f.v[e + 1] = *place_in<float>(tile, element_offset(at, tile, top, left, e + 1, traded, true));
    } else {
      const u64 both = *place_in<u64>(tile, offset);
      f.v[e] = math::from_bits(u32(both));
      f.v[e + 1] = math::from_bits(u32(both >> 32));
    }
  }
  return f;
}

BT_TILE_TEMPLATE BT_FN Fragment<T> load_fragments(Place at, BT_TILE tile, int top, int left, bool traded,
                                                  bool transposed) {
  Fragment<T> f;
  if (has_load_matrices()) {
    const int second = at.rank & 8, later = at.rank >> 1 & 8;  // which half of the rows, and of the columns
    const int offset = tile.offset_of(top, left, (at.rank & 7) + (traded ? later : second), traded ? second : later);
    load_matrices(f.pair, tile.bytes + offset, transposed);
    return f;
  }
  BT_UNROLL
  for (int e = 0; e < kLaneElements; e += 2) {
    const int offset = element_offset(at, tile, top, left, e, traded, transposed);
    f.pair[e / 2] = transposed
                        ? *place_in<u16>(tile, offset) |
                              u32(*place_in<u16>(tile, element_offset(at, tile, top, left, e + 1, traded, true))) << 16
                        : *place_in<u32>(tile, offset);
  }
  return f;
}

// The 16 x 16 block as it is, or its transpose, as either operand.
BT_TILE_TEMPLATE BT_FN Fragment<T> load_left(Place at, BT_TILE tile, int top, int left) {
  return load_fragments(at, tile, top, left, false, false);
}
BT_TILE_TEMPLATE BT_FN Fragment<T> load_left_transposed(Place at, BT_TILE tile, int top, int left) {
  return load_fragments(at, tile, top, left, true, true);
}
BT_TILE_TEMPLATE BT_FN RightFragment<T> load_right(Place at, BT_TILE tile, int top, int left) {
  return {load_fragments(at, tile, top, left, false, mma_transposes_right())};
}
BT_TILE_TEMPLATE BT_FN RightFragment<T> load_right_transposed(Place at, BT_TILE tile, int top, int left) {
  return {load_fragments(at, tile, top, left, true, !mma_transposes_right())};
}

// From fragments to a tile.

template <int kRows, int kColumns>
BT_FN void put_fragment(Place at, BT_SHARED Tile<float, kRows, kColumns>& tile, int top, int left, Sums f) {
  BT_UNROLL
  for (int e = 0; e < kLaneElements; e += 2) {
    *place_in<u64>(tile, element_offset(at, tile, top, left, e, false, false)) = bits_of_pair(f, e);
  }
}

BT_TILE_TEMPLATE BT_FN void put_fragment(Place at, BT_TILE tile, int top, int left, Fragment<T> f) {
  BT_UNROLL
  for (int e = 0; e < kLaneElements; e += 2)
    *place_in<u32>(tile, element_offset(at, tile, top, left, e, false, false)) = f.pair[e / 2];
}

template <int kRows, int kColumns>
BT_FN void put_transposed(Place at, BT_SHARED Tile<float, kRows, kColumns>& tile, int top, int left, Sums f) {
  BT_UNROLL
  for (int e = 0; e < kLaneElements; ++e)
    *place_in<float>(tile, element_offset(at, tile, top, left, e, true, true)) = f.v[e];
}

// From a tile to packs, on their way to global memory.

BT_TILE_TEMPLATE BT_FN Pack take_pack(BT_TILE tile, int row, int column) {
  RawPack raw = {};
  BT_UNROLL
  for (int part = 0; part < int(sizeof(T)) / 2; ++part)
    set_words(raw, part, *place_in<Words>(tile, tile.offset_of(row, column + 4 * part)));
  return unpack(raw, DTypeOf<T>::value);
}

BT_TILE_TEMPLATE BT_FN float take_element(BT_TILE tile, int row, int column) {
  return widen(T(*place_in<T>(tile, tile.offset_of(row, column))));
}

struct TileCell {
  int row, column;
};

// The place of a tile's i-th pack. Eight lanes take four packs from each of two rows, which lie in different banks.
template <int kColumns>
BT_FN TileCell nth_pack(u32 i) {
  const u32 kPacks = kColumns / kPack;
  return {int(i / (2 * kPacks) * 2 + (i >> 2 & 1)), int((i % (2 * kPacks) >> 3 << 2 | (i & 3)) * kPack)};
}

}  // namespace gpu
}  // namespace bt
