// The scores of a block of rows against a tile of keys, for the forward and the backward alike. They are held as
// [keys, kRows], with rows along the lanes. The softmax then needs no sum across lanes, K and V are broadcast as they
// lie, and any head size fills the vectors.
#pragma once
#include <utility>

#include "cpu/random.h"
#include "ops/attention/softmax_cpu.h"

namespace bt::cpu::BT_ISA {

inline constexpr int kRows = 64, kKeys = 48;

// The operands of a product over the features: q and k, or the output's gradient and v.
template <typename A>
struct Features {
  const int size;
  const Product product;
  const i64 pitch = round_up(size, kLanes<A>);
  const i64 depth = product == Product::plain ? size : ceil_div(size, 2);

  BT_FN Features(int size, DType rows, DType keys)
      : size(size),
        product(rows == kBF16 && keys == kBF16 && processor().bf16_dot ? Product::bf16_pairs : Product::plain) {}

  BT_FN bool paired() const { return product == Product::bf16_pairs; }

  // From [count, pitch] to [depth, kRows]. `to` has room for [pitch, kRows].
  void to_lanes(const A* rows, int count, A* to) const {
    read_block<A>({rows, DTypeOf<A>::value, 1, pitch}, paired() ? 2 * depth : depth, count, to, kRows);
    if constexpr (std::is_same_v<A, float>) {
      for (i64 d = 0; paired() && d < depth; ++d) {
        for (int i = 0; i < count; i += kLanes<A>)
          store(to + d * kRows + i, pair_of(load(to + 2 * d * kRows + i), load(to + (2 * d + 1) * kRows + i)));
      }
    }
  }

  // To [count, pitch], as multiply() takes them.
  void read_keys(const Block& from, i64 count, A* to) const {
    if (!paired()) return read_block(from, count, size, to, pitch);
    for (i64 j = 0; j < count; ++j) {
      to[j * pitch + depth - 1] = 0;
      std::memcpy(to + j * pitch, from.at(j, 0).data, 2 * size);
    }
  }

  void multiply(const A* keys, int count, const A* lanes, int rows, A* to) const {
    BT_ISA::multiply<A>({count, rows, depth, keys, pitch, 1, lanes, kRows, to, kRows, false, product});
  }
};

// Which keys of a tile each row sees. The tile is trimmed to the range of keys that any row sees.
struct Visibility {
  int skipped, count;  // how many of the tile's keys come before that range, and how many are in it
  u64 any;             // the keys that any row sees; bit j is the range's key j
  bool whole;          // every row sees all of it, and `rows` is not filled in
  u64 rows[kRows];
};

template <typename A>
class RowBlock {
 public:
  using V = Vec<A>;

  BT_FN RowBlock(const AttentionParams& p, const AttentionInputs& in, const Head& h, i64 first)
      : p(p), in(in), h(h), first(int(first)), count(int(min<i64>(kRows, h.queries * p.group - first))) {}

  const AttentionParams& p;
  const AttentionInputs& in;
  const Head& h;
  const int first, count, lanes = round_up(count, kLanes<A>);
  const Range reach = visible_keys(p, h, first, first + count - 1);

  // How much memory read() needs.
  static BT_FN i64 memory_size(const AttentionParams& p, const Features<A>& qk) {
    return (qk.pitch + p.grid_h + p.grid_w) * kRows;
  }

  // Leaves the rows of q in `rows` too, as [count, qk.pitch]. Unless they are to be paired, they come scaled.
  void read(const Features<A>& qk, A* memory, A* rows) {
    queries_ = memory;
    terms_ = memory + qk.pitch * kRows;
    read_rows<A>(p, in.q, p.q, h, first, count, qk.size, qk.paired() ? 1 : value_of<A>(p.scale), rows, qk.pitch);
    qk.to_lanes(rows, count, queries_);
    if (p.grid_w == 0) return;
    fill<A>(terms_, (p.grid_h + p.grid_w) * kRows, 0);
    const A* bias = static_cast<const A*>(in.bias);
    for_terms(p.bias, [&](i64 term, i64 element) BT_INLINE { terms_[term] = bias[element]; });
  }

  // Calls body(term, element) to match [grid_h + grid_w, kRows] with a tensor like the bias.
  template <typename Body>
  BT_FN void for_terms(const Operand& t, Body&& body) const {
    for (int i = 0; i < count; ++i) {
      const i64 row = score_offset(p, t, h, first + i, 0);
      const i64 top = row + vertical_term(p, (first + i) / p.group, 0),
                side = row + horizontal_term(p, (first + i) / p.group, 0);
      for (i64 y = 0; y < p.grid_h; ++y) body(y * kRows + i, top - y);
      for (i64 x = 0; x < p.grid_w; ++x) body((p.grid_h + x) * kRows + i, side - x);
    }
  }

  // Calls body(j, vertical, horizontal) with where the terms of some keys start in that array.
  template <typename Body>
  BT_FN void for_grid(i64 first_key, int keys, Body&& body) const {
    i64 y = first_key / p.grid_w, x = first_key % p.grid_w;
    for (int j = 0; j < keys; ++j) {
      body(j, y * kRows, (p.grid_h + x) * kRows);
      if (++x == p.grid_w) {
        x = 0;
        ++y;
      }
    }
  }

  void find_visible(i64 first_key, int keys, Visibility& visible) const {
    const int last = first + count - 1;
    const bool one_mask = p.mask.stride[1] == 0 && p.mask.stride[2] == 0;
    u64 any = bits_in(reach, first_key, keys), all = 0;
    if (any && one_mask) {
      any &= kept_keys(p, in, h, first, first_key, keys);
      all = any & bits_in(visible_keys(p, h, first, first), first_key, keys) &
            bits_in(visible_keys(p, h, last, last), first_key, keys);
    }
    if (any && all != ones_between(any)) {
      const u64 kept = std::exchange(any, 0);
      all = kept;
      for (int i = 0; i < count; ++i) {
        u64 bits = kept & bits_in(visible_keys(p, h, first + i, first + i), first_key, keys);
        if (!one_mask) bits &= kept_keys(p, in, h, first + i, first_key, keys);
        visible.rows[i] = bits;
        any |= bits;
        all &= bits;
      }
    }
    visible.skipped = any ? __builtin_ctzll(any) : 0;
    visible.count = any ? 64 - __builtin_clzll(any) - visible.skipped : 0;
    visible.any = any >> visible.skipped;
    visible.whole = !any || all == ones_between(any);
    for (int i = 0; !visible.whole && i < lanes; ++i)
      visible.rows[i] = i < count ? visible.rows[i] >> visible.skipped : 0;
  }

  // The scores of the visible keys, the first of which is first_key. `softcap_slope`, if given, gets the softcap's
  // derivative.
  void score(const Features<A>& qk, const A* keys, i64 first_key, const Visibility& visible, A* scores,
             A* softcap_slope) const {
    const int n = visible.count;
    qk.multiply(keys, n, queries_, count, scores);
    if (qk.paired())
      for_scores(n, [=, scale = V(value_of<A>(p.scale))](i64 at, int)
                        BT_INLINE { store(scores + at, load(scores + at) * scale); });
    for (int j = 0; p.softcap.value > 0 && j < n; ++j) apply_softcap(p, scores + j * kRows, lanes);
    if (p.softcap.value > 0 && softcap_slope) {
      for_scores(n, [=, inverse = V(1 / value_of<A>(p.softcap))](i64 at, int) BT_INLINE {
        const V t = load(scores + at) * inverse;
        store(softcap_slope + at, V(1) - t * t);
      });
    }
    if (p.grid_w > 0) {
      add_terms(first_key, n, scores);
    } else if (p.bias.dtype != kAbsent) {
      add_bias(first_key, n, scores);
    }
    if (p.slopes.dtype != kAbsent) add_distances(first_key, n, scores);
    if (!visible.whole) hide(visible, scores);
  }

  // What dropout multiplies the weights of some keys by.
  void dropout_factors(i64 first_key, int keys, A* factors) const {
    alignas(64) u64 blocks[kRows] = {};
    alignas(64) u32 words[4 * kRows];
    for (int i = 0; i < count; ++i)
      blocks[i] = u64(row_number(p, h, first + i)) * u64(p.dropout_pitch / 4) + first_key / 4;
    const A kept = value_of<A>(p.kept_factor);
    const int threshold = int(p.dropout_bits);
    for (int j = 0; j < keys; ++j) {
      const int word = (first_key + j) % 4;
      if (j == 0 || word == 0) {
        stream_blocks(in.rng[0], in.rng[1], blocks, lanes, words, kRows);
        for (int i = 0; i < kRows; ++i) ++blocks[i];
      }
      for (int i = 0; i < lanes; ++i)
        factors[j * kRows + i] = int(words[word * kRows + i] >> 8) >= threshold ? kept : 0;
    }
  }

  // Calls body(at, lane) for each vector of the scores of some keys.
  template <typename Body>
  BT_FN void for_scores(int keys, Body&& body) const {
    for (int j = 0, width = lanes; j < keys; ++j) {
      for (int i = 0; i < width; i += kLanes<A>) body(j * kRows + i, i);
    }
  }

 private:
  // The bits from the lowest that is set to the highest.
  static BT_FN u64 ones_between(u64 bits) { return (~u64(0) >> __builtin_clzll(bits)) & ~((bits & -bits) - 1); }

  void add_terms(i64 first_key, int keys, A* scores) const {
    for_grid(first_key, keys, [=, terms = terms_, width = lanes](int j, i64 vertical, i64 horizontal) BT_INLINE {
      for (int i = 0; i < width; i += kLanes<A>) {
        A* at = scores + j * kRows + i;
        store(at, load(at) + (load(terms + vertical + i) + load(terms + horizontal + i)));
      }
    });
  }

  void add_bias(i64 first_key, int keys, A* scores) const {
    alignas(64) A by_row[kRows * kKeys], by_key[kKeys * kRows];
    read_bias(p, in, h, first, count, first_key, keys, by_row, kKeys);
    read_block<A>({by_row, DTypeOf<A>::value, 1, kKeys}, keys, count, by_key, kRows);
    for_scores(keys, [&](i64 at, int) BT_INLINE { store(scores + at, load(scores + at) + load(by_key + at)); });
  }

  void add_distances(i64 first_key, int keys, A* scores) const {
    alignas(64) A slopes[kRows] = {}, ahead[kRows] = {};
    for (int i = 0; i < count; ++i) {
      slopes[i] = slope_of(p, in, h, first + i);
      ahead[i] = A(position_of(p, h, first + i) - first_key);
    }
    for_scores(keys, [&](i64 at, int i) BT_INLINE {
      const V distance = math::abs(load(ahead + i) - V(A(at / kRows)));
      store(scores + at, load(scores + at) - load(slopes + i) * distance);
    });
  }

  void hide(const Visibility& visible, A* scores) const {
    using Bits = at::vec::int_same_size_t<A>;
    constexpr int kAtOnce = kKeys / 2;
    for (int base = 0; base < visible.count; base += kAtOnce) {
      alignas(64) Bits bits[kRows];
      for (int i = 0; i < lanes; ++i) bits[i] = Bits(visible.rows[i] >> base);
      for_scores(min(kAtOnce, visible.count - base), [&](i64 at, int i) BT_INLINE {
        const Vec<Bits> unseen = (Vec<Bits>::loadu(bits + i) & Vec<Bits>(Bits(1) << at / kRows)) == Vec<Bits>(0);
        A* score = scores + base * kRows + at;
        store(score, math::select(at::vec::cast<A>(unseen), V(-kInfinity<A>), load(score)));
      });
    }
  }

  A *queries_ = nullptr, *terms_ = nullptr;
};

}  // namespace bt::cpu::BT_ISA
