// The blocked, threaded driver of cpu/gemm.h, and its loaders for plain matrices.
#include "cpu/gemm.h"

#include <numeric>

#include "cpu/kernel.h"

namespace bt::cpu::BT_ISA {
namespace {

bool can_pair(const Block& m) {
  if (m.dtype != kBF16) return false;
  return m.step == 1 ? m.stride % 2 == 0 && reinterpret_cast<uintptr_t>(m.data) % 4 == 0 : m.stride == 1;
}

Product product_for(const Block& left, const Block& right, i64 depth) {
  const bool pairs = processor().bf16_dot && depth % 2 == 0 && can_pair(left) && can_pair(right);
  return pairs ? Product::bf16_pairs : Product::plain;
}

// A bfloat16 matrix with a unit step, viewed as floats that each hold two values.
Block as_pairs(const Block& m) { return {m.data, kF32, m.stride / 2, 1}; }

// to[k * pitch + r] = the pair (m(r, 2k), m(r, 2k + 1)), for a matrix whose rows are neighbours in memory.
void zip_pairs(const Block& m, i64 rows, i64 pairs, float* to, i64 pitch) {
  for (i64 k = 0; k < pairs; ++k, to += pitch) {
    const bf16* even = static_cast<const bf16*>(m.at(0, 2 * k).data);
    const bf16* odd = even + m.step;
    for_lanes<float>(rows, [=](i64 i, auto count)
                               BT_INLINE { store(to + i, pair_of(load(even + i, count), load(odd + i, count))); });
  }
}

template <typename A>
struct MatrixLoader {
  Block matrix;
  Product product;
  bool depth_first;  // fills to[k * pitch + r]

  void operator()(i64 row, i64 count, i64 k, i64 depth, A* to, i64 pitch) const {
    const auto read = [&](const Block& from) {
      if (depth_first) {
        read_block(from.transposed(), depth, count, to, pitch);
      } else {
        read_block(from, count, depth, to, pitch);
      }
    };
    if (product == Product::plain && depth_first && matrix.stride == 1) {
      // These are short runs far apart, which the hardware prefetcher misses.
      constexpr i64 kRuns = 8;
      for (i64 i = 0; i < depth; i += kRuns) {
        const Block runs = matrix.at(row, k + i).transposed();
        prefetch_rows(runs.at(2 * kRuns, 0), kRuns, count);
        read_block(runs, min(kRuns, depth - i), count, to + i * pitch, pitch);
      }
      return;
    }
    if (product == Product::plain) return read(matrix.at(row, k));
    if (matrix.step == 1) return read(as_pairs(matrix).at(row, k));
    if constexpr (std::is_same_v<A, float>) {
      if (depth_first) return zip_pairs(matrix.at(row, 2 * k), count, depth, to, pitch);
      const i64 padded = round_up(count, kLanes<float>);
      const Scratch<float> zipped(depth * padded);
      zip_pairs(matrix.at(row, 2 * k), count, depth, zipped, padded);
      read({zipped, kF32, 1, padded});
    }
  }
};

// For up to this many rows, it is cheaper to read a [depth, n] matrix in place than to pack it.
constexpr i64 kUnpackedRows = 4;

// sums[r, j] += the sum over kDepth values of k of a[r, k] b[k, j].
template <int kDepth, typename T, typename A>
BT_FN void accumulate_rows(i64 m, i64 n, const A* a, i64 a_pitch, const T* b, i64 stride, A* sums, i64 pitch) {
  for (i64 row = 0; row < m; ++row, a += a_pitch, sums += pitch) {
    Vec<A> factors[kDepth];
    for (int k = 0; k < kDepth; ++k) factors[k] = Vec<A>(a[k]);
    for_lanes<A>(n, [&](i64 j, auto count) BT_INLINE {
      Vec<A> sum(0);
      BT_UNROLLED
      for (int k = 0; k < kDepth; ++k) {
        if (row == 0) __builtin_prefetch(b + (k + kDepth) * stride + j, 0, 2);
        sum = at::vec::fmadd(factors[k], load(b + k * stride + j, count), sum);
      }
      store(sums + j, load(sums + j) + sum);
    });
  }
}

template <typename A>
void stream_rows(i64 m, i64 n, i64 depth, const Block& left, const Block& right, typename Gemm<A>::Finish finish) {
  const i64 pitch = round_up(depth, kLanes<A>);
  const Scratch<A> rows(m * pitch);
  read_block<A>(left, m, depth, rows, pitch);
  const auto compute = [&](i64 column, i64 count, A* sums, i64 sums_pitch) {
    for (i64 row = 0; row < m; ++row) fill<A>(sums + row * sums_pitch, round_up(count, kLanes<A>), 0);
    with_readable_type<A>(right.dtype, [&]<typename T>(T) {
      const T* b = static_cast<const T*>(right.data) + column;
      i64 k = 0;
      for (; k + 8 <= depth; k += 8)
        accumulate_rows<8>(m, count, rows + k, pitch, b + k * right.step, right.step, sums, sums_pitch);
      for (; k < depth; ++k)
        accumulate_rows<1>(m, count, rows + k, pitch, b + k * right.step, right.step, sums, sums_pitch);
    });
  };
  stream_columns<A>(m, n, depth, compute, finish);
}

// With up to this many rows, and values in all of them, packing the right operand takes too large a share of the time.
constexpr i64 kMaxRowsInLanes = 64, kMaxValuesInLanes = 1 << 17;

// The transpose of the product, whose lanes are the rows of the left operand. So that one is packed, and stays in L2,
// and the right one streams from memory in the order in which it is stored.
void stream_transposed(i64 m, i64 n, i64 depth, const Block& left, const Block& right, Gemm<float>::Finish finish) {
  constexpr i64 kSlab = 512, kBand = std::lcm(kTileRows, 16);
  const i64 pitch = round_up(m, kLanes<float>);
  const Scratch<float> packed(depth * pitch);
  read_block<float>(left.transposed(), depth, m, packed, pitch);
  const auto compute = [&](i64 column, i64 count, float* sums, i64 sums_pitch) {
    const Scratch<float> transposed(kBand * pitch), widened(kTileRows * kSlab);
    for (i64 band = 0; band < count; band += kBand) {
      const i64 height = min(kBand, count - band);
      for (i64 row = 0; row < height; row += kTileRows) {
        for (i64 k = 0; k < depth; k += kSlab) {
          const Block tile = right.at(column + band + row, k);
          Multiply<float> job = {min<i64>(kTileRows, height - row),
                                 m,
                                 min(kSlab, depth - k),
                                 static_cast<const float*>(tile.data),
                                 tile.stride,
                                 1,
                                 packed + k * pitch,
                                 pitch,
                                 transposed + row * pitch,
                                 pitch,
                                 k > 0};
          if (tile.dtype != kF32) {
            read_block<float>(tile, job.m, job.depth, widened, kSlab);
            job.a = widened;
            job.a_stride = kSlab;
          }
          multiply_and_prefetch(job, tile.at(kTileRows, 0));
        }
      }
      read_block<float>({transposed, kF32, 1, pitch}, m, height, sums + band, sums_pitch);
    }
  };
  stream_columns<float>(m, n, depth, compute, finish);
}

}  // namespace

// A task owns a block of the result. For each slab of the depth it packs its panels of the right operand,
// which stay in L2, and runs one tile's rows of the left operand at a time across them from L1.
template <typename A>
void gemm(const Gemm<A>& job) {
  constexpr i64 kPanel = kPanelWidth<A>, kMaxRows = (kRegisters >= 32 ? 64 : 128) * kTileRows;
  // Packed panels take 512 KB where L2 has a megabyte or more, and 192 KB elsewhere.
  constexpr i64 kSlab = kSlabDepth<A>, kMaxColumns = kRegisters >= 32 ? 256 : 192;
  // The left operand is loaded in whole tiles that are also whole vectors, for loaders that transpose.
  constexpr i64 kBand = std::lcm(kTileRows, kLanes<A>), kLeftPitch = kSlab + 16;
  if (job.m == 0 || job.n == 0) return;

  // Blocks are equal, and each thread gets as many, at least two. Columns are cut first: rows share the cost of
  // packing.
  const i64 threads = thread_count(), wanted = threads > 1 ? 2 * threads : 1, bands = ceil_div(job.m, kMaxRows);
  const i64 strips =
      round_up(max(ceil_div(job.n, kMaxColumns), ceil_div(wanted, bands)), threads / std::gcd(threads, bands));
  const i64 alignment = job.whole_slabs ? 64 : max<i64>(kPanel, 16);
  const i64 width = max<i64>(round_up(ceil_div(job.n, strips), alignment), 64);
  i64 height = round_up(ceil_div(job.m, bands), kTileRows);
  const auto tasks = [&] { return ceil_div(job.m, height) * ceil_div(job.n, width); };
  while (tasks() < threads && height > 4 * kTileRows) height = round_up(height / 2, kTileRows);
  const i64 row_blocks = ceil_div(job.m, height);

  parallel_tasks(tasks(), height * width * job.depth / 16, [&](i64 task) {
    const i64 top = task % row_blocks * height, rows = min(height, job.m - top);
    const i64 first = task / row_blocks * width, columns = min(width, job.n - first);
    const Scratch<A> sums(height * width), panels(kSlab * width), left(kBand * kLeftPitch);
    if (job.depth == 0) fill<A>(sums, rows * width, 0);
    for (i64 k = 0; k < job.depth; k += kSlab) {
      const i64 depth = min(kSlab, job.depth - k), piece = job.whole_slabs ? columns : kPanel;
      for (i64 j = 0; j < columns; j += piece)
        job.load_right(first + j, min(piece, columns - j), k, depth, panels + j * kSlab, kPanel);
      for (i64 i = 0; i < rows; i += kTileRows) {
        const i64 m = min<i64>(kTileRows, rows - i);
        if (i % kBand == 0) job.load_left(top + i, min(kBand, rows - i), k, depth, left, kLeftPitch);
        for (i64 j = 0; j < columns; j += kPanel) {
          multiply<A>({m, min(kPanel, columns - j), depth, left + i % kBand * kLeftPitch, kLeftPitch, 1,
                       panels + j * kSlab, kPanel, sums + i * width + j, width, k > 0, job.product});
        }
      }
    }
    for (i64 i = 0; i < rows; ++i) job.finish(top + i, first, columns, sums + i * width);
  });
}

template <typename A>
void stream_columns(i64 m, i64 n, i64 depth, c10::function_ref<void(i64, i64, A*, i64)> compute,
                    typename Gemm<A>::Finish finish) {
  constexpr i64 kShare = 16, kColumnBlock = 1024;
  parallel_for(ceil_div(n, kShare), kShare * depth / 2, [&](i64 begin, i64 end) {
    const Scratch<A> sums(m * kColumnBlock);
    const i64 last = min(end * kShare, n);
    for (i64 column = begin * kShare; column < last; column += kColumnBlock) {
      const i64 count = min(kColumnBlock, last - column);
      compute(column, count, sums, kColumnBlock);
      for (i64 row = 0; row < m; ++row) finish(row, column, count, sums + row * kColumnBlock);
    }
  });
}

template <typename A>
void gemm(i64 m, i64 n, i64 depth, const Block& left, const Block& right, typename Gemm<A>::Finish finish) {
  if (m <= kUnpackedRows && right.step != 1 && right.stride == 1)
    return stream_rows<A>(m, n, depth, left, right, finish);
  const Product product = product_for(left, right, depth);
  const i64 words = product == Product::plain ? depth : depth / 2, pitch = round_up(words, kLanes<A>);
  const MatrixLoader<A> load_left = {left, product, false};
  if (m > max(2 * kDotRows, min(3 * kDotRows, 9)) || right.step != 1) {
    if constexpr (std::is_same_v<A, float>) {
      const bool is_small = m <= kMaxRowsInLanes && m * depth <= kMaxValuesInLanes;
      if (is_small && depth > 0 && right.step == 1 && product == Product::plain)
        return stream_transposed(m, n, depth, left, right, finish);
    }
    return gemm<A>({m, n, words, load_left, MatrixLoader<A>{right, product, true}, finish, product});
  }
  const Scratch<A> rows(m * pitch);
  load_left(0, m, 0, words, rows, pitch);
  const Block stream = product == Product::plain ? right : as_pairs(right);
  const auto compute = [&](i64 column, i64 count, A* sums, i64 sums_pitch) {
    dots<A>({m, count, words, rows, pitch, stream.at(column, 0), sums, sums_pitch, kPrefetchBytes, product});
  };
  stream_columns<A>(m, n, depth, compute, finish);
}

template void stream_columns<float>(i64, i64, i64, c10::function_ref<void(i64, i64, float*, i64)>, Gemm<float>::Finish);
template void gemm(const Gemm<float>&);
template void gemm(const Gemm<double>&);
template void gemm<float>(i64, i64, i64, const Block&, const Block&, Gemm<float>::Finish);
template void gemm<double>(i64, i64, i64, const Block&, const Block&, Gemm<double>::Finish);

}  // namespace bt::cpu::BT_ISA
