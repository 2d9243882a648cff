// Lanes are vectors of x, so the codebook is read in place, and each lane keeps its own best with no work across
// lanes. Scores exist only for a batch of codes, in L1.
#include "ops/audio/vq.h"

#include "cpu/gemm.h"
#include "cpu/lanes.h"
#include "cpu/rows.h"

namespace bt::cpu::BT_ISA {
namespace {

constexpr i64 kBatch = 8 * kTileRows, kMaxPanels = 4;

template <typename A>
struct alignas(64) BestCodes {
  A score[kPanelWidth<A>], code[kPanelWidth<A>];
};

template <int kVectors, typename A>
void update_best(BestCodes<A>& best_codes, const A* products, const A* half_norms, i64 first, i64 count) {
  using V = Vec<A>;
  V best[kVectors], winner[kVectors], code = V(A(first));
  for (int v = 0; v < kVectors; ++v) {
    best[v] = load(best_codes.score + v * kLanes<A>);
    winner[v] = load(best_codes.code + v * kLanes<A>);
  }
  for (i64 i = 0; i < count; ++i, code = code + V(1)) {
    const V half_norm(half_norms[first + i]);
    BT_UNROLLED
    for (int v = 0; v < kVectors; ++v) {
      const V score = load(products + i * kPanelWidth<A> + v * kLanes<A>) - half_norm, wins = score > best[v];
      best[v] = math::select(wins, score, best[v]);
      winner[v] = math::select(wins, code, winner[v]);
    }
  }
  for (int v = 0; v < kVectors; ++v) {
    store(best_codes.score + v * kLanes<A>, best[v]);
    store(best_codes.code + v * kLanes<A>, winner[v]);
  }
}

template <typename A>
void search(const VqParams& p, const Block& x, i64 rows, const A* codebook, const A* half_norms, i64* indices) {
  constexpr i64 kPanel = kPanelWidth<A>;
  const i64 count = ceil_div(rows, kPanel), stride = p.codebook.stride[0];
  const Scratch<A> panels(count * kPanel * p.depth);
  alignas(64) A products[kBatch * kPanel];
  BestCodes<A> best_codes[kMaxPanels];
  for (i64 j = 0; j < count; ++j) {
    read_block(x.at(j * kPanel, 0).transposed(), p.depth, min(kPanel, rows - j * kPanel), panels + j * kPanel * p.depth,
               kPanel);
    fill<A>(best_codes[j].score, kPanel, -kInfinity<A>);
    fill<A>(best_codes[j].code, kPanel, 0);
  }
  for (i64 first = 0; first < p.codes; first += kBatch) {
    const i64 codes = min(kBatch, p.codes - first);
    for (i64 j = 0; j < count; ++j) {
      const i64 width = min(kPanel, rows - j * kPanel);
      multiply<A>({codes, width, p.depth, codebook + first * stride, stride, 1, panels + j * kPanel * p.depth, kPanel,
                   products, kPanel, false});
      with_constant<kTileVectors>(ceil_div(width, kLanes<A>), [&](auto vectors) {
        update_best<vectors.value>(best_codes[j], products, half_norms, first, codes);
      });
    }
  }
  for (i64 row = 0; row < rows; ++row) {
    const BestCodes<A>& found = best_codes[row / kPanel];
    indices[row] = found.score[row % kPanel] < kInfinity<A> ? i64(found.code[row % kPanel]) : 0;
  }
}

}  // namespace

void vq_encode(const VqParams& p, const void* x, const void* codebook, void* out, i64* indices) {
  with_arithmetic_type(p.x.dtype, [&]<typename A>(A) {
    const auto code = [&](i64 index) { return static_cast<const A*>(codebook) + offset(p.codebook, index); };
    const Scratch<A> half_norms(p.codes);
    parallel_for(p.codes, p.depth, [&](i64 begin, i64 end) {
      for (i64 index = begin; index < end; ++index) {
        const A* values = code(index);
        half_norms.get()[index] = A(0.5) * reduce_row<Sum, A>(p.depth, [=](i64 i, auto count) BT_INLINE {
                                    const Vec<A> v = load(values + i, count);
                                    return v * v;
                                  });
      }
    });
    // The panels of a task share each pass over the codebook.
    const i64 panels = ceil_div(p.rows, kPanelWidth<A>);
    const i64 height = max<i64>(min(panels / (4 * thread_count()), kMaxPanels), 1) * kPanelWidth<A>;
    parallel_tasks(ceil_div(p.rows, height), height * p.codes * (p.depth + 8) / 16, [&](i64 task) {
      const i64 top = task * height, rows = min(height, p.rows - top);
      search<A>(p, matrix(x, p.x).at(top, 0), rows, code(0), half_norms, indices + top);
      for (i64 row = top; row < top + rows; ++row)
        write_row(code(indices[row]), p.depth, advance(out, p.out.dtype, offset(p.out, row)), p.out.dtype);
    });
  });
}

}  // namespace bt::cpu::BT_ISA
