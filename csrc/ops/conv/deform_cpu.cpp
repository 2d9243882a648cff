// Memory-bound: no AVX-512 build.
#include "ops/conv/deform.h"

#include "cpu/lanes.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {
namespace {

// Calls body(corners, at) for each sample of these rows and groups, where `at` is its place among the samples.
template <typename A, typename Body>
BT_FN void for_samples(const DeformParams& p, const void* offsets, const void* mask, Interval rows, Interval groups,
                       Body&& body) {
  const i64 taps = tap_count(p), width = p.x.inner / p.groups;
  for (i64 row = rows.first; row < rows.end; ++row) {
    const DeformOutput o = deform_output(p, row);
    for (i64 tap = 0; tap < taps; ++tap) {
      for (i64 group = groups.first; group < groups.end; ++group) {
        body(corners_of(p, static_cast<const A*>(offsets), static_cast<const A*>(mask), o, group, tap),
             (row * taps + tap) * p.x.inner + group * width);
      }
    }
  }
}

// The same for the whole tile, in threads, and with each corner's channels, which are zeros outside the image.
template <typename A, typename Body>
void read_samples(const DeformParams& p, const void* x, const void* offsets, const void* mask, Body&& body) {
  const i64 width = p.x.inner / p.groups;
  parallel_for(p.images * p.outputs, tap_count(p) * p.x.inner * 4, [&](i64 begin, i64 end) {
    const Scratch<A> zeros(width);
    fill<A>(zeros, width, 0);
    for_samples<A>(p, offsets, mask, {begin, end}, {0, p.groups}, [&](const Corners<A>& c, i64 at) BT_INLINE {
      const A* values[4];
      for (int i = 0; i < 4; ++i) values[i] = c.at[i] < 0 ? zeros.get() : static_cast<const A*>(x) + c.at[i];
      body(c, values, at, width);
    });
  });
}

}  // namespace

void deform_sample(const DeformParams& p, const void* x, const void* offsets, const void* mask, void* samples) {
  with_arithmetic_type(p.x.dtype, [&]<typename A>(A) {
    read_samples<A>(p, x, offsets, mask, [=](const Corners<A>& c, const A* const* values, i64 at, i64 width) BT_INLINE {
      Vec<A> weights[4];
      for (int i = 0; i < 4; ++i) weights[i] = Vec<A>(corner_weight(c, i));
      for_lanes<A>(width, [&](i64 j, auto count) BT_INLINE {
        Vec<A> sum = weights[0] * load(values[0] + j, count);
        for (int i = 1; i < 4; ++i) sum = at::vec::fmadd(weights[i], load(values[i] + j, count), sum);
        store(static_cast<A*>(samples) + at + j, sum, count);
      });
    });
  });
}

void deform_grad_offsets(const DeformParams& p, const void* x, const void* offsets, const void* mask,
                         const void* grad_samples, void* grad_offsets, void* grad_mask) {
  with_arithmetic_type(p.x.dtype, [&]<typename A>(A) {
    read_samples<A>(p, x, offsets, mask, [&](const Corners<A>& c, const A* const* values, i64 at, i64 width) BT_INLINE {
      Vec<A> sums[4] = {Vec<A>(0), Vec<A>(0), Vec<A>(0), Vec<A>(0)};
      for_lanes<A>(width, [&](i64 j, auto count) BT_INLINE {
        const Vec<A> grad = load(static_cast<const A*>(grad_samples) + at + j, count);
        for (int i = 0; i < 4; ++i) sums[i] = at::vec::fmadd(grad, load(values[i] + j, count), sums[i]);
      });
      A dots[4];
      sum_lanes4(sums, dots);
      write_offset_and_mask_grads(p, c, dots, static_cast<A*>(grad_offsets), static_cast<A*>(grad_mask));
    });
  });
}

// The threads divide the images and the channels among them, so each sum has one owner and one order.
void deform_grad_input(const DeformParams& p, const void* offsets, const void* mask, const void* grad_samples,
                       void* grad_x) {
  constexpr i64 kCacheLine = 16;
  const i64 width = p.x.inner / p.groups, lines = ceil_div(p.x.inner, kCacheLine);
  with_arithmetic_type(p.x.dtype, [&]<typename A>(A) {
    parallel_for(p.images * lines, p.outputs * tap_count(p) * kCacheLine * 4, [&](i64 begin, i64 end) {
      for (i64 image = begin / lines; image * lines < end; ++image) {
        const Interval own =
            clipped((begin - image * lines) * kCacheLine, (end - image * lines) * kCacheLine, p.x.inner);
        for (i64 group = own.first / width; group * width < own.end; ++group) {
          const Interval part = clipped(own.first - group * width, own.end - group * width, width);
          for_samples<A>(p, offsets, mask, {image * p.outputs, (image + 1) * p.outputs}, {group, group + 1},
                         [&](const Corners<A>& c, i64 at) BT_INLINE {
                           const A* grad = static_cast<const A*>(grad_samples) + at + part.first;
                           for (int i = 0; i < 4; ++i) {
                             if (c.at[i] < 0) continue;
                             A* to = static_cast<A*>(grad_x) + c.at[i] + part.first;
                             const Vec<A> weight(corner_weight(c, i));
                             for_lanes<A>(part.end - part.first, [=](i64 j, auto count) BT_INLINE {
                               store(to + j, at::vec::fmadd(weight, load(grad + j, count), load(to + j, count)), count);
                             });
                           }
                         });
        }
      }
    });
  });
}

}  // namespace bt::cpu::BT_ISA
