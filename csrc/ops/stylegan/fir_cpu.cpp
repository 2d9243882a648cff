// Rows stream through the passes, each of which keeps only the few that the next one still needs. A row is split by
// phase: column x is element x / phases of strip x % phases. With the right number of phases at each step, every tap of
// every pass is a dense run of its input, whatever the ratios.
#include "ops/stylegan/fir.h"

#include <numeric>
#include <optional>

#include "cpu/gemm.h"
#include "cpu/lanes.h"
#include "cpu/write_buffer.h"
#include "ops/stylegan/bias_act.h"

namespace bt::cpu::BT_ISA {
namespace {

// How many vectors of a strip are summed at once.
constexpr int kMaxVectors = kRegisters >= 16 ? 10 : 4;

// The latest rows of one tile's columns, at some point of the chain.
template <typename A>
class Ring {
 public:
  Ring(Patch patch, i64 phases, i64 slots)
      : patch(patch),
        phases(phases),
        strips(min(phases, patch.width)),
        runs(ceil_div(ceil_div(patch.width, phases), kMaxVectors * kLanes<A>)),
        vectors(ceil_div(ceil_div(patch.width, phases), runs * kLanes<A>)),
        pitch(runs * vectors * kLanes<A>),
        stride(strips * pitch),
        size(slots * stride),
        data(size + pitch + 4 * kLanes<A>) {
    // Lanes past the end of a strip are computed and never used, but they must not be slow.
    fill<A>(data, size + pitch + 4 * kLanes<A>, 0);
  }

  i64 place(i64 column) const { return column % phases * pitch + column / phases; }
  BT_FN i64 after(i64 start) const { return start + stride == size ? 0 : start + stride; }
  BT_FN i64 start_of(i64 row) const {
    const i64 start = head_ - (next_ - row) * stride;
    return start < 0 ? start + size : start;
  }

  void clear() { next_ = INT64_MIN; }

  // Calls make(row, where) for each of these rows that is new. They never go back.
  template <typename Make>
  BT_FN void extend(Interval rows, Make&& make) {
    for (next_ = max(next_, rows.first); next_ < rows.end; ++next_, head_ = after(head_)) make(next_, data + head_);
  }

  const Patch patch;  // of the first tile
  const i64 phases, strips, runs, vectors, pitch, stride, size;
  const Scratch<A> data;

 private:
  i64 next_ = 0, head_ = 0;
};

template <typename A>
void split_row(const A* line, const Ring<A>& ring, A* to) {
  const i64 width = ring.patch.width, phases = ring.phases, pitch = ring.pitch;
  if (phases == 1) {
    for (i64 i = 0; i < width; i += kLanes<A>) store(to + i, load(line + i));
  } else if (phases == 2 && width > 1) {
    for (i64 i = 0; 2 * i < width; i += kLanes<A>) {
      const auto [even, odd] = unzip(load(line + 2 * i), load(line + 2 * i + kLanes<A>));
      store(to + i, even);
      store(to + pitch + i, odd);
    }
  } else {
    for (i64 strip = 0; strip < ring.strips; ++strip, to += pitch) {
      for (i64 i = 0; i * phases + strip < width; ++i) to[i] = line[i * phases + strip];
    }
  }
}

template <typename A>
void join_row(const A* from, const Ring<A>& ring, i64 at, i64 width, WriteBuffer<A>& out) {
  const i64 phases = ring.phases, pitch = ring.pitch;
  A* to = out.reserve(at, width, false);
  i64 done = 0;
  if (phases == 1) {
    for (; done + kLanes<A> <= width; done += kLanes<A>) store(to + done, load(from + done));
  } else if (phases == 2) {
    for (; 2 * (done + kLanes<A>) <= width; done += kLanes<A>) {
      const auto [low, high] = zip(load(from + done), load(from + pitch + done));
      store(to + 2 * done, low);
      store(to + 2 * done + kLanes<A>, high);
    }
  }
  for (i64 strip = 0; strip < ring.strips; ++strip, from += pitch) {
    for (i64 i = done; i * phases + strip < width; ++i) to[i * phases + strip] = from[i];
  }
}

// Makes the rows of a ring: by one pass over an earlier stage, or by reading an image.
template <typename A>
class Stage {
 public:
  Stage(Patch patch, i64 phases, i64 slots, const FirFilter* filter, int index, const void* weights)
      : ring(patch, phases, slots),
        f(filter ? &filter->pass[index] : nullptr),
        depth_(f ? ceil_div(f->y.taps, f->y.up) * ceil_div(f->x.taps, f->x.up) + 1 : 0),
        lists_(f ? min(f->y.up, f->y.taps + 1) : 0),
        values_(f ? f->y.taps * f->x.taps : patch.width + 4 * kLanes<A>),
        taps_(lists_ * ring.strips * depth_) {
    for (i64 tap = 0; f && tap < f->y.taps * f->x.taps; ++tap)
      values_[tap] = fir_weight(*f, filter->weighted, static_cast<const A*>(weights), tap) * value_of<A>(f->gain);
  }

  void follow(Stage& source) {
    source_ = &source;
    for (i64 list = 0; list < lists_ * ring.strips; ++list) {
      Tap* next = taps_ + list * depth_;
      for (i64 y = list / ring.strips, start = 0; y < f->y.taps; y += f->y.up, start += source.ring.stride) {
        for (Phase x = phase_of(f->x, ring.patch.left + list % ring.strips); x.tap < f->x.taps;
             x.tap += f->x.up, ++x.input)
          *next++ = {start + source.ring.place(x.input - source.ring.patch.left), values_[y * f->x.taps + x.tap]};
      }
      next->place = -1;
    }
    with_constant<kMaxVectors>(ring.vectors, [&](auto vectors) { make_ = &Stage::filter<vectors.value>; });
  }

  // The bias has a value for each of `channels`, if there are any.
  void read_from(const Images& image, const void* data, const void* bias, i64 channels) {
    image_ = &image;
    data_ = data;
    bias_ = static_cast<const A*>(bias);
    channels_ = channels;
  }

  // Its rows go through the leaky ReLU, or are multiplied by its slope at the guide's.
  void set_activation(const FirParams& p, Stage* guide) { act_ = &p, guide_ = guide; }

  void start(i64 plane, i64 left) {
    ring.clear();
    if (guide_) guide_->start(plane, left);
    if (f) return source_->start(plane, phase_of(f->x, left).input);
    plane_ = plane;
    left_ = left;
    shift_ = channels_ ? bias_[plane % channels_] : 0;
    fill<A>(values_, ring.patch.width + 2 * kLanes<A>, 0);
  }

  // Returns where the first of the rows starts in the ring.
  BT_FN i64 provide(Interval rows) {
    ring.extend(rows, [&](i64 row, A* to) BT_INLINE { (this->*make_)(row, to); });
    return ring.start_of(rows.first);
  }

  Ring<A> ring;
  const FirPass* const f;

 private:
  struct Tap {
    i64 place;  // in the source's ring, from the start of the first row that is needed
    A weight;
  };

  void read(i64 row, A* to) {
    const Images& t = *image_;
    const Interval inside = clipped(-left_, t.width - left_, ring.patch.width);
    const i64 n = inside.end - inside.first;
    if (u64(row) >= u64(t.height) || n <= 0) return fill<A>(to, ring.stride, 0);
    A* line = values_ + inside.first;
    with_storage_type<A>(t.dtype, [&]<typename T>(T) BT_INLINE {
      const T* from = static_cast<const T*>(data_) + pixel_offset(t, plane_, row, left_ + inside.first);
      const Vec<A> shift(shift_);
      if (n < kLanes<A>) return store(line, load(from, int(n)) + shift, int(n));
      for (i64 i = 0; i + kLanes<A> < n; i += kLanes<A>) store(line + i, load(from + i) + shift);
      store(line + n - kLanes<A>, load(from + n - kLanes<A>) + shift);
    });
    split_row<A>(values_, ring, to);
  }

  template <int kVectors>
  void filter(i64 row, A* to) {
    const Phase y = phase_of(f->y, row);
    const i64 rows = fast_div(f->y.taps - y.tap + f->y.up - 1, f->y.up);
    const i64 first = source_->provide({y.input, y.input + rows}), size = source_->ring.size;
    const A* guide_row = guide_ ? guide_->ring.data + guide_->provide({row, row + 1}) : nullptr;
    const A* from = source_->ring.data;
    const Tap* list = taps_ + min(y.tap, lists_ - 1) * ring.strips * depth_;
    for (i64 strip = 0, done = 0; strip < ring.strips; ++strip, list += depth_) {
      for (i64 i = 0; i < ring.pitch; i += kVectors * kLanes<A>, done += kVectors * kLanes<A>) {
        Vec<A> sums[kVectors];
        BT_UNROLLED
        for (int v = 0; v < kVectors; ++v) sums[v] = Vec<A>(0);
        for (const Tap* tap = list; tap->place >= 0; ++tap) {
          const i64 at = first + tap->place;
          const A* source = from + i + (at < size ? at : at - size);
          asm("" : "+r"(source));  // or GCC keeps an index, and each load takes longer
          BT_UNROLLED
          for (int v = 0; v < kVectors; ++v)
            sums[v] = at::vec::fmadd(Vec<A>(tap->weight), load(source + v * kLanes<A>), sums[v]);
        }
        if (act_) {
          const ActSettings<Vec<A>> s = {value_of<A>(act_->slope), value_of<A>(act_->gain), value_of<A>(act_->limit)};
          BT_UNROLLED
          for (int v = 0; v < kVectors; ++v)
            sums[v] = guide_row
                          ? clamped_act_backward(kActLrelu, 1, true, sums[v], load(guide_row + done + v * kLanes<A>), s)
                          : clamped_act(kActLrelu, sums[v], s);
        }
        BT_UNROLLED
        for (int v = 0; v < kVectors; ++v) store(to + done + v * kLanes<A>, sums[v]);
      }
    }
  }

  const i64 depth_, lists_;
  const Scratch<A> values_;  // the weights, or the row that is being read
  const Scratch<Tap> taps_;  // for each first tap along y and each strip, a list with an end mark
  void (Stage::*make_)(i64, A*) = &Stage::read;
  Stage *source_ = nullptr, *guide_ = nullptr;
  const FirParams* act_ = nullptr;
  const Images* image_ = nullptr;
  const void* data_ = nullptr;
  const A* bias_ = nullptr;
  i64 channels_ = 0, plane_ = 0, left_ = 0;
  A shift_ = 0;
};

// The stages of a call, which are laid out from the result backwards.
template <typename A>
class Chain {
 public:
  // Starts a new branch of the chain: the next stage added makes these columns, and no earlier stage reads it.
  void branch(Patch patch, i64 phases) { patch_ = patch, phases_ = phases, slots_ = 1, reader_ = nullptr; }

  // Returns the stage of its last pass.
  Stage<A>* add(const FirFilter& filter, const void* weights) {
    const int last = count_;
    for (int i = filter.passes - 1; i >= 0; --i) {
      const FirPass& f = *add(&filter, i, weights).f;
      patch_ = source_patch(f, patch_);
      phases_ = phases_ * f.x.down / f.x.up;
      slots_ = ceil_div(f.y.taps, f.y.up);
    }
    return filter.passes ? &*stages_[last] : nullptr;
  }

  Stage<A>& add_image() { return add(nullptr, 0, nullptr); }
  Stage<A>& result() { return *stages_[0]; }

 private:
  Stage<A>& add(const FirFilter* filter, int index, const void* weights) {
    Stage<A>& stage = stages_[count_++].emplace(patch_, phases_, slots_, filter, index, weights);
    if (reader_) reader_->follow(stage);
    return *(reader_ = &stage);
  }

  std::optional<Stage<A>> stages_[8];
  int count_ = 0;
  Patch patch_ = {};
  i64 phases_ = 1, slots_ = 1;
  Stage<A>* reader_ = nullptr;
};

// The fewest phases of the result that give a whole number of them before every pass. Tiles that start at its multiples
// are all alike.
i64 result_phases(const FirParams& p) {
  i64 phases = 1, middle = 1;
  const auto through = [&](const FirFilter& f, i64& current) {
    for (int i = f.passes - 1; i >= 0; --i) {
      const FirAxis& x = f.pass[i].x;
      const i64 times = x.up / std::gcd(x.up, current * x.down), before = current * times * x.down / x.up;
      phases *= times;
      middle *= times;
      current = before;
    }
  };
  through(p.second, middle);
  for (const FirFilter* f : {&p.first, &p.guiding}) {
    i64 current = middle;
    through(*f, current);
  }
  return phases;
}

// Even shares of the result, narrow enough for the rings to stay in L1. Only a few planes are cut into bands.
Patch first_tile(const FirParams& p, i64 phases) {
  const Patch middle = source_patch(p.second, {0, 0, 1, p.y.width});
  const i64 widest = max(p.y.width, max(middle.width, source_patch(p.first, middle).width));
  const i64 bands = min(ceil_div(p.y.height, 64), ceil_div<i64>(4 * thread_count(), p.y.planes));
  return {0, 0, ceil_div(p.y.height, bands),
          min(p.y.width, round_up(ceil_div(p.y.width, ceil_div(widest, 400)), phases))};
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
      Chain<A> chain;
      chain.branch(tile, phases);
      chain.add(p.second, second);
      Stage<A>& middle = *chain.add(p.first, first);
      chain.add_image().read_from(p.x, x, bias, guided ? 0 : p.biased_channels);
      chain.branch(middle.ring.patch, middle.ring.phases);
      if (p.between != kNothingBetween) middle.set_activation(p, chain.add(p.guiding, guiding));
      if (guided) chain.add_image().read_from(p.guide, guide, bias, p.biased_channels);

      Stage<A>& result = chain.result();
      WriteBuffer<A> out(y, p.y.dtype, tile.width);
      for (i64 task = begin; task < end; ++task) {
        const i64 plane = task / (bands * columns), top = task / columns % bands * tile.height,
                  left = task % columns * tile.width;
        result.start(plane, left);
        for (i64 row = top; row < min(top + tile.height, p.y.height); ++row) {
          join_row<A>(result.ring.data + result.provide({row, row + 1}), result.ring,
                      pixel_offset(p.y, plane, row, left), min(tile.width, p.y.width - left), out);
        }
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
