// Lanes are pixels. A task takes a run of them through every subpixel, so it reads nine long streams at a time.
#include "ops/spatial/convex.h"

#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

template <typename T>
class Run {
 public:
  using A = Acc<T>;

  // Shorter for many channels, whose neighbours should stay in L2.
  static i64 longest(const ConvexParams& p) {
    return round_up(greater<i64>(4096 / greater<i64>(p.channels, 4), 64), 16);
  }
  static i64 count(const ConvexParams& p) { return ceil_div(p.height * p.width, longest(p)); }

  Run(const ConvexParams& p, i64 task)
      : p(p),
        sample(task / count(p)),
        first(task % count(p) * pitch),
        length(lesser(pitch, pixels - first)),
        split_(p.channels * p.factor * pitch),
        joined_(pitch * p.factor + kLanes<A>) {}

  // Where the run starts in the weights of a subpixel's first neighbour, and in a channel's.
  BT_FN i64 weights_at(i64 row, i64 column) const {
    return (sample * kNeighbours * p.factor * p.factor + row * p.factor + column) * pixels + first;
  }
  BT_FN i64 neighbours_at(i64 channel) const { return (sample * p.channels + channel) * kNeighbours * pixels + first; }

  // One row of subpixels of the fine image, by channel and column.
  BT_FN A* split(i64 channel, i64 column) const { return split_ + (channel * p.factor + column) * pitch; }

  template <typename Count>
  BT_FN void load_shares(const T* weights, Count count, Vec<A>* share) const {
    BT_UNROLLED
    for (int k = 0; k < kNeighbours; ++k) {
      share[k] = load(weights + k * apart, count);
      __builtin_prefetch(weights + k * apart + pixels, 0, 2);  // the next subpixel
    }
    softmax_of_neighbours(share);
  }

  void write(i64 row, void* fine) const {
    for_stretches(row, [&](i64 channel, i64 i, i64 n, i64 at) {
      for (i64 column = 0, factor = p.factor; column < factor; ++column) {
        const A* from = split(channel, column) + i;
        for (i64 j = 0; j < n; ++j) joined_[j * factor + column] = from[j];
      }
      write_row<A>(joined_, n * p.factor, advance(fine, p.fine, at), p.fine);
    });
  }

  void read(i64 row, const void* fine) const {
    for_stretches(row, [&](i64 channel, i64 i, i64 n, i64 at) {
      const A* from = read_row<A>(advance(fine, p.fine, at), p.fine, 1, n * p.factor, joined_);
      for (i64 column = 0, factor = p.factor; column < factor; ++column) {
        A* to = split(channel, column) + i;
        for (i64 j = 0; j < n; ++j) to[j] = from[j * factor + column];
      }
    });
  }

  const ConvexParams& p;
  const i64 pixels = p.height * p.width, apart = p.factor * p.factor * pixels, pitch = longest(p);
  const i64 sample, first, length;

 private:
  // The parts of the run that lie in one row of the image, and where each is in the fine one.
  template <typename Body>
  void for_stretches(i64 row, Body&& body) const {
    for (i64 channel = 0; channel < p.channels; ++channel) {
      for (i64 i = 0, n; i < length; i += n) {
        const i64 y = (first + i) / p.width, x = (first + i) % p.width;
        n = lesser(length - i, p.width - x);
        body(channel, i, n,
             ((((sample * p.channels + channel) * p.height + y) * p.factor + row) * p.width + x) * p.factor);
      }
    }
  }

  const Scratch<A> split_, joined_;
};

template <typename Body>
void for_runs(const ConvexParams& p, Body&& body) {
  with_storage_type(p.weights, [&]<typename T>(T) {
    parallel_tasks(p.batch * Run<T>::count(p),
                   lesser(Run<T>::longest(p), p.height * p.width) * p.factor * p.factor * kNeighbours,
                   [&](i64 task) { body(Run<T>(p, task)); });
  });
}

}  // namespace

void convex(const ConvexParams& p, const void* neighbours, const void* weights, void* fine) {
  for_runs(p, [&]<typename T>(const Run<T>& run) {
    using A = Acc<T>;
    for (i64 row = 0; row < p.factor; ++row) {
      for (i64 column = 0; column < p.factor; ++column) {
        const T* logits = static_cast<const T*>(weights) + run.weights_at(row, column);
        for_lanes<A>(run.length, [&](i64 i, auto count) BT_INLINE {
          Vec<A> share[kNeighbours];
          run.load_shares(logits + i, count, share);
          for (i64 channel = 0; channel < p.channels; ++channel) {
            const A* around = static_cast<const A*>(neighbours) + run.neighbours_at(channel) + i;
            Vec<A> sum(0);
            BT_UNROLLED
            for (int k = 0; k < kNeighbours; ++k) sum = math::fma(share[k], load(around + k * run.pixels, count), sum);
            store(run.split(channel, column) + i, sum);
          }
        });
      }
      run.write(row, fine);
    }
  });
}

void convex_backward(const ConvexParams& p, const void* neighbours, const void* weights, const void* grad,
                     void* grad_neighbours, void* grad_weights) {
  for_runs(p, [&]<typename T>(const Run<T>& run) {
    using A = Acc<T>;
    for (i64 row = 0; row < p.factor; ++row) {
      run.read(row, grad);
      for (i64 column = 0; column < p.factor; ++column) {
        const i64 at = run.weights_at(row, column);
        for_lanes<A>(run.length, [&](i64 i, auto count) BT_INLINE {
          Vec<A> share[kNeighbours], pull[kNeighbours];
          run.load_shares(static_cast<const T*>(weights) + at + i, count, share);
          BT_UNROLLED
          for (int k = 0; k < kNeighbours; ++k) pull[k] = Vec<A>(0);
          for (i64 channel = 0; channel < p.channels; ++channel) {
            const Vec<A> g = load(run.split(channel, column) + i, count);
            BT_UNROLLED
            for (int k = 0; k < kNeighbours; ++k) {
              const i64 place = run.neighbours_at(channel) + k * run.pixels + i;
              A* sum = static_cast<A*>(grad_neighbours) + place;
              pull[k] = math::fma(g, load(static_cast<const A*>(neighbours) + place, count), pull[k]);
              store(sum, math::fma(g, share[k], row + column ? load(sum, count) : Vec<A>(0)), count);
            }
          }
          pull_through_softmax(share, pull);
          BT_UNROLLED
          for (int k = 0; k < kNeighbours; ++k)
            store(static_cast<T*>(grad_weights) + at + k * run.apart + i, pull[k], count);
        });
      }
    }
  });
}

}  // namespace bt::cpu::BT_ISA
