// A row is kept split by phase: column x is element x / phases of strip x % phases. With the right number of phases
// at each step, every tap of every pass is a dense run of its input, whatever the ratios.
#include "ops/stylegan/fir.h"

#include <numeric>

#include "cpu/gemm.h"
#include "cpu/outbox.h"
#include "ops/stylegan/bias_act.h"

namespace bt::cpu::BT_ISA {
namespace {

// How many vectors of a strip are summed at once.
constexpr int kMostVectors = kRegisters >= 16 ? 10 : 4;

// A tile's rows, before or after some pass.
template <typename A>
struct Sheet {
  Sheet(Patch patch, i64 phases)
      : patch(patch),
        phases(phases),
        strips(lesser(phases, patch.width)),
        runs(ceil_div(ceil_div(patch.width, phases), kMostVectors * kLanes<A>)),
        vectors(ceil_div(ceil_div(patch.width, phases), runs * kLanes<A>)),
        pitch(runs * vectors * kLanes<A>),
        stride(strips * pitch),
        data(room()) {
    // Lanes past the end of a strip are computed and never used, but they must not be slow.
    fill<A>(data, room(), 0);
  }

  i64 room() const { return patch.height * stride + pitch + 4 * kLanes<A>; }
  i64 place(i64 column) const { return column % phases * pitch + column / phases; }

  const Patch patch;  // of the first tile
  const i64 phases, strips, runs, vectors, pitch, stride;
  const Scratch<A> data;
};

// One pass of a filter, which owns the sheet that it reads. A negative index stands for a pass that the filter lacks.
template <typename A>
class Pass {
 public:
  Pass(const FirFilter& filter, int index, const void* weights, const Sheet<A>& to)
      : from(index < 0 ? Patch{0, 0, 0, 1} : source_patch(filter.pass[index], to.patch),
             index < 0 ? 1 : to.phases * filter.pass[index].x.down / filter.pass[index].x.up),
        f_(filter.pass[greater(index, 0)]),
        to_(to),
        exists_(index >= 0),
        depth_(exists_ ? ceil_div(f_.x.taps, f_.x.up) : 0),
        weights_(exists_ ? f_.y.taps * f_.x.taps : 0),
        columns_(to.strips * (depth_ + 1)) {
    if (!exists_) return;
    for (i64 tap = 0; tap < f_.y.taps * f_.x.taps; ++tap)
      weights_[tap] = fir_weight(f_, filter.weighted, static_cast<const A*>(weights), tap) * value_of<A>(f_.gain);
    for (i64 strip = 0; strip < to.strips; ++strip) {
      Column* next = columns_ + strip * (depth_ + 1);
      for (Phase x = phase_of(f_.x, to.patch.left + strip); x.tap < f_.x.taps; x.tap += f_.x.up, ++x.input)
        *next++ = {from.place(x.input - from.patch.left), x.tap};
      next->tap = -1;
    }
  }

  const Sheet<A>& input() const { return exists_ ? from : to_; }

  void run(Patch target) const {
    if (exists_) with_constant<kMostVectors>(to_.vectors, [&](auto vectors) { run<vectors.value>(target); });
  }

  const Sheet<A> from;

 private:
  struct Column {
    i64 place, tap;
  };

  template <int kVectors>
  __attribute__((noinline)) void run(Patch target) const {
    const i64 top = source_patch(f_, target).top, stride = from.stride, taps = f_.y.taps, up = f_.y.up,
              width = f_.x.taps;
    A* out = to_.data;
    for (i64 row = 0; row < target.height; ++row) {
      const Phase y = phase_of(f_.y, target.top + row);
      for (i64 strip = 0; strip < to_.strips; ++strip) {
        const Column* columns = columns_ + strip * (depth_ + 1);
        for (i64 i = 0; i < to_.pitch; i += kVectors * kLanes<A>, out += kVectors * kLanes<A>) {
          Vec<A> sums[kVectors];
          BT_UNROLLED
          for (int v = 0; v < kVectors; ++v) sums[v] = Vec<A>(0);
          for (const Column* column = columns; column->tap >= 0; ++column) {
            const A* source = from.data + (y.input - top) * stride + column->place + i;
            for (i64 tap = y.tap; tap < taps; tap += up, source += stride) {
              const Vec<A> weight(weights_[tap * width + column->tap]);
              BT_UNROLLED
              for (int v = 0; v < kVectors; ++v)
                sums[v] = at::vec::fmadd(weight, load(source + v * kLanes<A>), sums[v]);
            }
          }
          BT_UNROLLED
          for (int v = 0; v < kVectors; ++v) store(out + v * kLanes<A>, sums[v]);
        }
      }
    }
  }

  const FirPass& f_;
  const Sheet<A>& to_;
  const bool exists_;
  const i64 depth_;
  const Scratch<A> weights_;
  const Scratch<Column> columns_;  // the taps along a row for each strip of the output, then an end mark
};

template <typename A>
class Filter {
 public:
  Filter(const FirFilter& f, const void* weights, const Sheet<A>& to)
      : f_(f),
        last_(f, f.passes - 1, weights, to),
        first_(f, f.passes - 2, weights, last_.input()),
        line_(input().patch.width + 4 * kLanes<A>) {}

  const Sheet<A>& input() const { return first_.input(); }

  // Fills the input for a patch of the output, with zeros outside the image.
  void read(const Images& t, const void* data, i64 plane, A bias, Patch target) const {
    const Sheet<A>& sheet = input();
    const Patch patch = source_patch(f_, target);
    const i64 width = sheet.patch.width;
    const Interval inside = clipped(-patch.left, t.width - patch.left, width);
    const i64 n = inside.end - inside.first;
    fill<A>(line_, width + 2 * kLanes<A>, 0);
    for (i64 row = 0; row < patch.height; ++row) {
      A* to = sheet.data + row * sheet.stride;
      if (u64(patch.top + row) >= u64(t.height) || n <= 0) {
        fill<A>(to, sheet.stride, 0);
        continue;
      }
      A* values = line_ + inside.first;
      read_block(Block{advance(data, t.dtype, pixel_offset(t, plane, patch.top + row, patch.left + inside.first)),
                       t.dtype, 0, 1},
                 1, n, values, 0);
      if (bias != 0) {
        for (i64 i = 0; i < n; i += kLanes<A>) store(values + i, load(values + i) + Vec<A>(bias));
        store(values + n, Vec<A>(0));
      }
      split(sheet, to);
    }
  }

  void run(Patch target) const {
    first_.run(source_patch(f_, target, greater(f_.passes - 1, 0)));
    last_.run(target);
  }

 private:
  BT_FN void split(const Sheet<A>& sheet, A* to) const {
    const i64 width = sheet.patch.width, phases = sheet.phases;
    if (phases == 1) {
      for (i64 i = 0; i < width; i += kLanes<A>) store(to + i, load(line_ + i));
    } else if (phases == 2 && width > 1) {
      for (i64 i = 0; 2 * i < width; i += kLanes<A>) {
        const auto [even, odd] = at::vec::deinterleave2(load(line_ + 2 * i), load(line_ + 2 * i + kLanes<A>));
        store(to + i, even), store(to + sheet.pitch + i, odd);
      }
    } else {
      for (i64 strip = 0; strip < sheet.strips; ++strip, to += sheet.pitch) {
        for (i64 i = 0; i * phases + strip < width; ++i) to[i] = line_[i * phases + strip];
      }
    }
  }

  const FirFilter& f_;
  const Pass<A> last_, first_;
  const Scratch<A> line_;
};

template <typename A>
void write_tile(const Sheet<A>& sheet, const Images& t, i64 plane, Patch patch, Outbox<A>& out) {
  const i64 width = lesser(patch.width, t.width - patch.left), phases = sheet.phases;
  for (i64 row = 0; row < patch.height; ++row) {
    const A* from = sheet.data + row * sheet.stride;
    A* to = out.reserve(pixel_offset(t, plane, patch.top + row, patch.left), width,
                        phases <= 2 && width % (phases * kLanes<A>));
    if (phases == 1) {
      for (i64 i = 0; i < width; i += kLanes<A>) store(to + i, load(from + i));
    } else if (phases == 2) {
      for (i64 i = 0; 2 * i < width; i += kLanes<A>) {
        const auto [low, high] = at::vec::interleave2(load(from + i), load(from + sheet.pitch + i));
        store(to + 2 * i, low), store(to + 2 * i + kLanes<A>, high);
      }
    } else {
      for (i64 strip = 0; strip < sheet.strips; ++strip, from += sheet.pitch) {
        for (i64 i = 0; i * phases + strip < width; ++i) to[i * phases + strip] = from[i];
      }
    }
  }
}

// The fewest phases of the result that give a whole number of them before every pass. Tiles that start at its multiples
// are all alike.
i64 result_phases(const FirParams& p) {
  i64 phases = 1, middle = 1;
  const auto through = [&](const FirFilter& f, i64& current) {
    for (int i = f.passes - 1; i >= 0; --i) {
      const FirAxis& x = f.pass[i].x;
      const i64 times = x.up / std::gcd(x.up, current * x.down), before = current * times * x.down / x.up;
      phases *= times, middle *= times, current = before;
    }
  };
  through(p.second, middle);
  for (const FirFilter* f : {&p.first, &p.guiding}) {
    i64 current = middle;
    through(*f, current);
  }
  return phases;
}

// Even shares of the result, for which the largest sheet takes about 128 KB.
Patch first_tile(const FirParams& p, i64 phases) {
  const auto largest = [&](Patch tile) {
    const Patch middle = source_patch(p.second, tile), source = source_patch(p.first, middle);
    return Patch{0, 0, greater(tile.height, greater(middle.height, source.height)),
                 greater(tile.width, greater(middle.width, source.width))};
  };
  const Patch whole = largest({0, 0, p.y.height, p.y.width});
  const i64 width = lesser(p.y.width, round_up(ceil_div(p.y.width, ceil_div(whole.width, 640)), phases));
  const i64 bands = ceil_div(whole.height * largest({0, 0, 1, width}).width, 32768);
  return {0, 0, ceil_div(p.y.height, bands), width};
}

}  // namespace

void fir(const FirParams& p, const void* x, const void* guide, const void* bias, const void* first, const void* guiding,
         const void* second, void* y) {
  const i64 phases = result_phases(p);
  const Patch tile = first_tile(p, phases);
  const i64 bands = ceil_div(p.y.height, tile.height), columns = ceil_div(p.y.width, tile.width);
  const bool guided = p.between == kSlopeBetween;
  with_arithmetic_type(p.y.dtype, [&]<typename A>(A) {
    parallel_for(p.y.planes * bands * columns, 4 * tile.height * tile.width, [&](i64 begin, i64 end) {
      const Sheet<A> result(tile, phases);
      const Filter<A> after(p.second, second, result);
      const Sheet<A>& middle = after.input();
      const Sheet<A> signs(guided ? middle.patch : Patch{0, 0, 0, 1}, middle.phases);
      const Filter<A> before(p.first, first, middle), beside(p.guiding, guiding, signs);
      const Shaping<Vec<A>> shaping = {value_of<A>(p.slope), value_of<A>(p.gain), value_of<A>(p.limit)};
      Outbox<A> out(y, p.y.dtype, tile.width);

      for (i64 task = begin; task < end; ++task) {
        const i64 plane = task / (bands * columns), top = task / columns % bands * tile.height;
        const Patch own = {top, task % columns * tile.width, lesser(tile.height, p.y.height - top), tile.width};
        const Patch between = source_patch(p.second, own);
        const A shift = p.biased_channels ? static_cast<const A*>(bias)[plane % p.biased_channels] : 0;
        before.read(p.x, x, plane, guided ? 0 : shift, between);
        before.run(between);
        A* values = middle.data;
        const i64 count = between.height * middle.stride;
        if (guided) {
          beside.read(p.guide, guide, plane, shift, between);
          beside.run(between);
          for (i64 i = 0; i < count; i += kLanes<A>)
            store(values + i, pulled(kActLrelu, 1, true, load(values + i), load(signs.data + i), shaping));
        } else if (p.between == kLeakyBetween) {
          for (i64 i = 0; i < count; i += kLanes<A>) store(values + i, shaped(kActLrelu, load(values + i), shaping));
        }
        after.run(own);
        write_tile(result, p.y, plane, own, out);
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
