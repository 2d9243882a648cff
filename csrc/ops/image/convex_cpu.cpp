// Lanes are pixels. A task takes a run of them through every subpixel. The softmax goes a step at a time over the run:
// as one chain it is too long for a processor to overlap with the next.
#include "ops/image/convex.h"

#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

// Each run of the weights is on a page of its own, so a shorter one waits on the TLB. A longer one leaves L1.
constexpr i64 kRun = 640;

constexpr int kInterleaved = 4;

// math::exp_of_negative of that many vectors, whose steps alternate.
BT_FN void exponentiate(float* values) {
  using namespace math::exp_parts;
  using V = Vec<float>;
  V rounded[kInterleaved], r[kInterleaved], p[kInterleaved];
  const auto each = [](auto&& step) BT_INLINE {
    BT_UNROLLED
    for (int v = 0; v < kInterleaved; ++v) step(v);
  };
  each([&](int v) BT_INLINE { r[v] = math::at_least(load(values + v * kLanes<float>), V(-88.0f)); });
  each([&](int v) BT_INLINE { rounded[v] = math::fma(r[v], V(kLog2e), V(kRounder)); });
  each([&](int v) BT_INLINE { r[v] = reduced(r[v], rounded[v] - V(kRounder)); });
  each([&](int v) BT_INLINE { p[v] = curve(r[v]); });
  each([&](int v) BT_INLINE { p[v] = math::fma(p[v], r[v], V(1)); });
  each([&](int v)
           BT_INLINE { store(values + v * kLanes<float>, math::fma(p[v], r[v], V(1)) * power_of_two(rounded[v])); });
}

BT_FN void exponentiate(double* values) {
  for (int i = 0; i < kInterleaved * kLanes<double>; i += kLanes<double>) store(values + i, load(values + i).exp());
}

template <typename T>
class Run {
 public:
  using A = Acc<T>;
  static constexpr i64 kPitch = kRun + 16;

  Run(const ConvexParams& p, i64 task)
      : p(p),
        sample(task / ceil_div(pixels, kRun)),
        first(task % ceil_div(pixels, kRun) * kRun),
        length(min(kRun, pixels - first)),
        split_(p.channels * p.factor * kPitch),
        joined_(kRun * p.factor + kLanes<A>) {}

  // Where the run starts in the weights of a subpixel's first neighbour, and in a channel's.
  BT_FN i64 weights_at(i64 row, i64 column) const {
    return (sample * kNeighbours * p.factor * p.factor + row * p.factor + column) * pixels + first;
  }
  BT_FN i64 neighbours_at(i64 channel) const { return (sample * p.channels + channel) * kNeighbours * pixels + first; }

  // One row of subpixels of the fine image, by channel and column.
  BT_FN A* split(i64 channel, i64 column) const { return split_ + (channel * p.factor + column) * kPitch; }

  // A neighbour's share is its odds times the pixel's scale.
  void softmax(const T* weights) {
    const i64 n = round_up(length, kLanes<A>), step = spacing, next = pixels;
    for_lanes<A>(length, [&](i64 i, auto count) BT_INLINE {
      Vec<A> logits[kNeighbours], max_logit(-kInfinity<A>);
      BT_UNROLLED
      for (int k = 0; k < kNeighbours; ++k)
        max_logit = max_per_lane(max_logit, logits[k] = load(weights + k * step + i, count));
      BT_UNROLLED
      for (int k = 0; k < kNeighbours; ++k) store(exps[k] + i, logits[k] - max_logit);
    });
    for (int k = 0; k < kNeighbours; ++k) {
      fill<A>(exps[k] + n, round_up(n, kInterleaved * kLanes<A>) - n, 0);
      for (i64 i = 0; i < n; i += kInterleaved * kLanes<A>) {
        for (size_t byte = 0; byte < kInterleaved * kLanes<A> * sizeof(T); byte += 64)  // of the next subpixel
          __builtin_prefetch(reinterpret_cast<const char*>(weights + k * step + next + i) + byte, 0, 2);
        exponentiate(exps[k] + i);
      }
    }
    for (i64 i = 0; i < n; i += kLanes<A>) {
      Vec<A> total = load(exps[0] + i);
      BT_UNROLLED
      for (int k = 1; k < kNeighbours; ++k) total = total + load(exps[k] + i);
      store(scales + i, Vec<A>(1) / total);
    }
  }

  void write(i64 row, void* fine) const {
    for_image_rows(row, [&](i64 channel, i64 i, i64 n, i64 at) {
      const i64 factor = p.factor;
      A* joined = joined_;
      if (factor % kLanes<A> == 0) {
        read_block(Block{split(channel, 0) + i, DTypeOf<A>::value, 1, kPitch}, n, factor, joined, factor);
      } else {
        for (i64 column = 0; column < factor; ++column) {
          const A* from = split(channel, column) + i;
          for (i64 j = 0; j < n; ++j) joined[j * factor + column] = from[j];
        }
      }
      write_row(joined, n * factor, advance(fine, p.fine, at), p.fine);
    });
  }

  void read(i64 row, const void* fine) const {
    for_image_rows(row, [&](i64 channel, i64 i, i64 n, i64 at) {
      read_block(Block{advance(fine, p.fine, at), p.fine, 1, p.factor}, p.factor, n, split(channel, 0) + i, kPitch);
    });
  }

  const ConvexParams& p;
  const i64 pixels = p.height * p.width, spacing = p.factor * p.factor * pixels, sample, first, length;
  alignas(64) A exps[kNeighbours][kPitch], scales[kPitch];

 private:
  // The parts of the run that lie in one row of the image, and where each is in the fine one.
  template <typename Body>
  void for_image_rows(i64 row, Body&& body) const {
    for (i64 channel = 0; channel < p.channels; ++channel) {
      for (i64 i = 0, n; i < length; i += n) {
        const i64 y = (first + i) / p.width, x = (first + i) % p.width;
        n = min(length - i, p.width - x);
        body(channel, i, n,
             ((((sample * p.channels + channel) * p.height + y) * p.factor + row) * p.width + x) * p.factor);
      }
    }
  }

  const Scratch<A> split_, joined_;
};

template <typename Body>
void for_runs(const ConvexParams& p, Body&& body) {
  const i64 pixels = p.height * p.width;
  with_storage_type(p.weights, [&]<typename T>(T) {
    parallel_tasks(p.batch * ceil_div(pixels, kRun), min(kRun, pixels) * p.factor * p.factor * kNeighbours,
                   [&](i64 task) {
                     Run<T> run(p, task);
                     body(run);
                   });
  });
}

}  // namespace

void convex(const ConvexParams& p, const void* neighbours, const void* weights, void* fine) {
  for_runs(p, [&]<typename T>(Run<T>& run) {
    using A = Acc<T>;
    for (i64 row = 0; row < p.factor; ++row) {
      for (i64 column = 0; column < p.factor; ++column) {
        run.softmax(static_cast<const T*>(weights) + run.weights_at(row, column));
        for (i64 channel = 0; channel < p.channels; ++channel) {
          const A* around = static_cast<const A*>(neighbours) + run.neighbours_at(channel);
          for_lanes<A>(
              run.length, [&, to = run.split(channel, column), pixels = run.pixels](i64 i, auto count) BT_INLINE {
                Vec<A> sums[3] = {Vec<A>(0), Vec<A>(0), Vec<A>(0)};
                BT_UNROLLED
                for (int k = 0; k < kNeighbours; ++k)
                  sums[k % 3] = math::fma(load(run.exps[k] + i), load(around + k * pixels + i, count), sums[k % 3]);
                store(to + i, (sums[0] + sums[1] + sums[2]) * load(run.scales + i));
              });
        }
      }
      run.write(row, fine);
    }
  });
}

void convex_backward(const ConvexParams& p, const void* neighbours, const void* weights, const void* grad,
                     void* grad_neighbours, void* grad_weights) {
  for_runs(p, [&]<typename T>(Run<T>& run) {
    using A = Acc<T>;
    const i64 pixels = run.pixels, spacing = run.spacing, channels = p.channels, corner = run.neighbours_at(0);
    const A* around = static_cast<const A*>(neighbours) + corner;
    A* sums = static_cast<A*>(grad_neighbours) + corner;
    for (i64 row = 0; row < p.factor; ++row) {
      run.read(row, grad);
      for (i64 column = 0; column < p.factor; ++column) {
        run.softmax(static_cast<const T*>(weights) + run.weights_at(row, column));
        T* to = static_cast<T*>(grad_weights) + run.weights_at(row, column);
        for_lanes<A>(run.length, [&](i64 i, auto count) BT_INLINE {
          Vec<A> share[kNeighbours], grad_share[kNeighbours];
          BT_UNROLLED
          for (int k = 0; k < kNeighbours; ++k) {
            share[k] = load(run.exps[k] + i) * load(run.scales + i);
            grad_share[k] = Vec<A>(0);
          }
          for (i64 channel = 0, place = i; channel < channels; ++channel) {
            const Vec<A> g = load(run.split(channel, column) + i, count);
            BT_UNROLLED
            for (int k = 0; k < kNeighbours; ++k, place += pixels) {
              grad_share[k] = math::fma(g, load(around + place, count), grad_share[k]);
              store(sums + place, math::fma(g, share[k], row + column ? load(sums + place, count) : Vec<A>(0)), count);
            }
          }
          softmax_backward(share, grad_share);
          BT_UNROLLED
          for (int k = 0; k < kNeighbours; ++k) store(to + k * spacing + i, grad_share[k], count);
        });
      }
    }
  });
}

}  // namespace bt::cpu::BT_ISA
