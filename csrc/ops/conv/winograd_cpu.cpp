// Lanes are channels. The inputs of a batch of tiles are transformed once, for all threads. Each thread then transforms
// one panel of the filters at a time, which therefore never exist whole.
#include "ops/conv/winograd.h"

#include "cpu/gemm.h"

namespace bt::cpu::BT_ISA {
namespace {

using V = Vec<float>;
constexpr i64 kPoints = 16, kPanel = kPanelWidth<float>, kChunk = 8 * kTileRows, kStep = kLanes<float>;

// Tiles side by side in one image, from the output pixel (y, x) on.
struct TileRun {
  i64 image, y, x, count;
};

class Winograd {
 public:
  Winograd(const WinogradParams& p, const void* x, const void* weight, const void* scales, const void* bias, void* y)
      : p(p), x_(x), weight_(weight), scales_(scales), bias_(bias), y_(y) {}

  void run() {
    const i64 tiles = p.images * rows_ * columns_, panels = ceil_div(p.outputs, kPanel);
    // A batch should stay in L3, yet have enough tiles to pay for transforming the filters.
    const i64 maximum = max<i64>((1 << 16) / pitch_, 6 * kChunk),
              batch = round_up(ceil_div(tiles, ceil_div(tiles, maximum)), kTileRows);
    const Scratch<float> inputs(ceil_div(batch, kChunk) * chunk_size_);
    for (i64 first = 0; first < tiles; first += batch) {
      const i64 count = min(batch, tiles - first), chunks = ceil_div(count, kChunk);
      const auto length = [&](i64 chunk) { return min(kChunk, count - chunk * kChunk); };
      const i64 blocks = ceil_div(p.inputs, kBlock);
      parallel_for(chunks * blocks, kChunk * kBlock * kPoints, [&](i64 begin, i64 end) {
        for (i64 task = begin; task < end; ++task) {
          const i64 chunk = task / blocks;
          transform_inputs(first + chunk * kChunk, length(chunk), task % blocks * kBlock, inputs + chunk * chunk_size_);
        }
      });
      parallel_for(panels * chunks, kChunk * kPanel * p.inputs, [&](i64 begin, i64 end) {
        const Scratch<float> filters(kPoints * filters_stride_), sums(kPoints * kSumsStride);
        for (i64 task = begin; task < end; ++task) {
          const i64 output = task / chunks * kPanel, chunk = task % chunks, width = min(kPanel, p.outputs - output);
          if (task == begin || chunk == 0) transform_filters(output, width, filters);
          for (i64 point = 0; point < kPoints; ++point) {
            multiply<float>({length(chunk), width, p.inputs, inputs + chunk * chunk_size_ + point * inputs_stride_,
                             pitch_, 1, filters + point * filters_stride_, kPanel, sums + point * kSumsStride, kPanel,
                             false});
          }
          write(first + chunk * kChunk, length(chunk), output, width, sums);
        }
      });
    }
  }

 private:
  // A cache line between the points keeps the sixteen of them out of one cache set.
  static constexpr i64 kBlock = 32, kCacheLine = 16, kSumsStride = kChunk * kPanel + kCacheLine;

  template <typename Body>
  void for_tile_runs(i64 first, i64 count, Body&& body) const {
    for (i64 done = 0; done < count;) {
      const i64 row = (first + done) / columns_, column = (first + done) % columns_;
      const TileRun s = {row / rows_, row % rows_ * 2, column * 2, min(count - done, columns_ - column)};
      body(s, done);
      done += s.count;
    }
  }

  void transform_inputs(i64 first, i64 count, i64 channel, float* to) const {
    constexpr i64 kRow = (2 * kChunk + 2) * kBlock + kCacheLine;
    alignas(64) float pixels[4 * kRow];
    const i64 channels = min(kBlock, p.inputs - channel), spacing = inputs_stride_;
    const i64 height = p.height + 2 - 2 * p.padding[0], width = p.width + 2 - 2 * p.padding[1];
    for_tile_runs(first, count, [&](const TileRun& s, i64 done) {
      const i64 left = s.x - p.padding[1], span = 2 * s.count + 2;
      for (i64 row = 0; row < 4; ++row) {
        const i64 y = s.y - p.padding[0] + row, begin = min(max<i64>(-left, 0), span);
        const i64 end = u64(y) < u64(height) ? max(min(span, width - left), begin) : begin;
        float* line = pixels + row * kRow;
        fill<float>(line, begin * kBlock, 0);
        const void* from = advance(x_, p.x.dtype, offset(p.x, s.image, channel, y) + (left + begin) * p.x.step);
        read_block(Block{from, p.x.dtype, p.x.step, p.x.stride[1]}, end - begin, channels, line + begin * kBlock,
                   kBlock);
        fill<float>(line + end * kBlock, (span - end) * kBlock, 0);
      }
      for (i64 tile = 0; tile < s.count; ++tile) {
        for (i64 c = 0; c < channels; c += kStep) {
          const float* corner = pixels + 2 * tile * kBlock + c;
          float* points = to + (done + tile) * pitch_ + channel + c;
          BT_UNROLLED
          for (int i = 0; i < 4; ++i) {
            // Both ways, four values become (d0 - d2, d1 + d2, d2 - d1, d1 - d3).
            const float *one = corner + (i == 3 ? 1 : i) * kRow, *other = corner + (i < 2 ? 2 : i == 2 ? 1 : 3) * kRow;
            V d[4];
            BT_UNROLLED
            for (int j = 0; j < 4; ++j)
              d[j] = i == 1 ? load(one + j * kBlock) + load(other + j * kBlock)
                            : load(one + j * kBlock) - load(other + j * kBlock);
            store(points + 4 * i * spacing, d[0] - d[2]);
            store(points + (4 * i + 1) * spacing, d[1] + d[2]);
            store(points + (4 * i + 2) * spacing, d[2] - d[1]);
            store(points + (4 * i + 3) * spacing, d[1] - d[3]);
          }
        }
      }
    });
  }

  // Three taps become (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2).
  static BT_FN V filter_point(int i, V g0, V g1, V g2) {
    return i == 0 ? g0 : i == 3 ? g2 : (i == 1 ? g0 + g2 + g1 : g0 + g2 - g1) * V(0.5f);
  }

  void transform_filters(i64 output, i64 width, float* to) const {
    constexpr i64 kInputs = 16;
    alignas(64) float taps[kInputs * 9 * kPanel];  // [input, tap, output]
    const Operand& w = p.weight;
    for (i64 input = 0, spacing = filters_stride_; input < p.inputs; input += kInputs) {
      const i64 count = min(kInputs, p.inputs - input);
      const auto read = [&](i64 first, i64 stride, i64 rows, float* target, i64 pitch) {
        read_block(Block{advance(weight_, w.dtype, offset(w, output, input) + first), w.dtype, stride, w.stride[0]},
                   rows, width, target, pitch);
      };
      if (w.step == 1 && w.stride[1] == 9) {
        read(0, 1, 9 * count, taps, kPanel);
      } else if (w.step == 1) {
        for (i64 i = 0; i < count; ++i) read(i * w.stride[1], 1, 9, taps + i * 9 * kPanel, kPanel);
      } else {
        for (i64 tap = 0; tap < 9; ++tap) read(tap * w.step, w.stride[1], count, taps + tap * kPanel, 9 * kPanel);
      }
      const i64 step = p.reversed ? -kPanel : kPanel;
      for (i64 i = 0; i < count; ++i) {
        for (i64 j = 0; j < width; j += kStep) {
          const float* g = taps + (i * 9 + (p.reversed ? 8 : 0)) * kPanel + j;
          BT_UNROLLED
          for (int row = 0; row < 4; ++row) {
            V h[3];
            BT_UNROLLED
            for (int k = 0; k < 3; ++k)
              h[k] = filter_point(row, load(g + k * step), load(g + (3 + k) * step), load(g + (6 + k) * step));
            BT_UNROLLED
            for (int k = 0; k < 4; ++k)
              store(to + (4 * row + k) * spacing + (input + i) * kPanel + j, filter_point(k, h[0], h[1], h[2]));
          }
        }
      }
    }
  }

  void write(i64 first, i64 count, i64 output, i64 width, const float* sums) const {
    constexpr i64 kSpan = 2 * kChunk;
    alignas(64) float scale[kPanel], shift[kPanel], pixels[2][kSpan * kPanel], planes[kPanel * kSpan];
    const auto read = [&](const void* data, const Operand& t, float otherwise, float* to) {
      if (data) {
        read_block(Block{advance(data, t.dtype, output * t.step), t.dtype, 0, t.step}, 1, width, to, 0);
      } else {
        fill(to, kPanel, otherwise);
      }
    };
    read(scales_, p.scales, 1, scale);
    read(bias_, p.bias, 0, shift);
    for_tile_runs(first, count, [&](const TileRun& s, i64 done) {
      for (i64 tile = 0; tile < s.count; ++tile) {
        for (i64 j = 0; j < width; j += kStep) {
          const float* points = sums + (done + tile) * kPanel + j;
          BT_UNROLLED
          for (int row = 0; row < 2; ++row) {
            // Both ways, four points become (m0 + m1 + m2, m1 - m2 - m3).
            V m[4];
            BT_UNROLLED
            for (int k = 0; k < 4; ++k) {
              const V a = load(points + (4 * row + k) * kSumsStride),
                      b = load(points + (4 * row + 4 + k) * kSumsStride),
                      c = load(points + (4 * row + 8 + k) * kSumsStride);
              m[k] = row == 0 ? a + b + c : a - b - c;
            }
            float* to = pixels[row] + 2 * tile * kPanel + j;
            store(to, at::vec::fmadd(m[0] + m[1] + m[2], load(scale + j), load(shift + j)));
            store(to + kPanel, at::vec::fmadd(m[1] - m[2] - m[3], load(scale + j), load(shift + j)));
          }
        }
      }
      const i64 span = min(2 * s.count, p.width - s.x), between = p.y.stride[1];
      for (i64 row = 0; row < 2 && s.y + row < p.height; ++row) {
        const auto put = [&](const float* from, i64 n, i64 at, i64 step) {
          write_row(from, n, advance(y_, p.y.dtype, offset(p.y, s.image, output, s.y + row) + s.x * p.y.step + at),
                    p.y.dtype, step);
        };
        if (p.y.step != 1) {
          for (i64 x = 0; x < span; ++x) put(pixels[row] + x * kPanel, width, x * p.y.step, between);
          continue;
        }
        read_block(Block{pixels[row], kF32, 1, kPanel}, width, span, planes, kSpan);
        for (i64 j = 0; j < width; ++j) put(planes + j * kSpan, span, j * between, 1);
      }
    });
  }

  const WinogradParams& p;
  const void *x_, *weight_, *scales_, *bias_;
  void* y_;
  const i64 rows_ = ceil_div(p.height, 2), columns_ = ceil_div(p.width, 2);
  const i64 pitch_ = round_up(p.inputs, kCacheLine) | kCacheLine, inputs_stride_ = kChunk * pitch_ + kCacheLine,
            chunk_size_ = kPoints * inputs_stride_;
  const i64 filters_stride_ = p.inputs * kPanel + kCacheLine;
};

}  // namespace

void winograd(const WinogradParams& p, const void* x, const void* weight, const void* scales, const void* bias,
              void* y) {
  Winograd(p, x, weight, scales, bias, y).run();
}

}  // namespace bt::cpu::BT_ISA
