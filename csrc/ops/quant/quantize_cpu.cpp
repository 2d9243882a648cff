#include "cpu/rows.h"
#include "ops/quant/decode_cpu.h"
#include "ops/quant/encode.h"

namespace bt::cpu::BT_ISA {
namespace {

using V = Vec<float>;
constexpr int kBatch = 16;  // groups at a time: whole vectors, and whole blocks

typedef int8_t Codes __attribute__((vector_size(kLanes<float>)));

// The lanes hold integers from -127 to 127.
template <typename Count>
BT_FN void store_int8(u8* to, V codes, Count count) {
  const Codes bytes = __builtin_convertvector(__builtin_convertvector(read<Floats>(&codes), Ints), Codes);
  if constexpr (std::is_same_v<Count, Full>) {
    std::memcpy(to, &bytes, sizeof bytes);
  } else {
    std::memcpy(to, &bytes, count);
  }
}

// Searches a vector of groups at a time, one to a lane.
void fit_groups(QType type, const float* values, int count, Fit<float>* fits) {
  for (int first = 0; first < count; first += kLanes<float>) {
    const int n = min(kLanes<float>, count - first);
    V x[kGroupSize];
    read_block<float>({values + first * kGroupSize, kF32, 1, kGroupSize}, kGroupSize, n, reinterpret_cast<float*>(x),
                      kLanes<float>);
    const Fit<V> fit = fit_group(type, x);
    for (int i = 0; i < 4; ++i)
      write_row(reinterpret_cast<const float*>(&fit) + i * kLanes<float>, n, reinterpret_cast<float*>(fits + first) + i,
                kF32, 4);
  }
}

template <QType kType>
void lay_out(const float* values, const Fit<float>* fits, int count, u8* to) {
  constexpr int kGroups = block_groups(kType), kBytes = block_bytes(kType);
  for (int first = 0; first < count; first += kGroups, to += block_bytes(kType)) {
    CodedGroup groups[kGroups] = {};
    for (int g = 0; g < kGroups; ++g) code_group(kType, values + (first + g) * kGroupSize, fits + first, g, groups[g]);
    _Pragma("GCC unroll 34") for (int i = 0; i < kBytes; ++i) to[i] = u8(block_byte(kType, groups, i));
  }
}

}  // namespace

void quantize_blocks(const QuantizeParams& p, const void* weight, u8* packed) {
  const Packed& w = p.packed;
  parallel_for(w.rows, 8 * w.columns, [&](i64 begin, i64 end) {
    alignas(64) float staging[kBatch * kGroupSize];
    Fit<float> fits[kBatch];
    for (i64 row = begin; row < end; ++row) {
      for (i64 first = 0; first < w.columns; first += kBatch * kGroupSize) {
        const int count = int(min<i64>(kBatch, (w.columns - first) / kGroupSize));
        const float* values =
            read_row(matrix(weight, p.weight).at(row, first).data, p.weight.dtype, 1, count * kGroupSize, staging);
        fit_groups(w.type, values, count, fits);
        u8* to = packed + row * w.stride + first / block_values(w.type) * block_bytes(w.type);
        with_qtype<kLastTuned>(w.type, [&](auto type) { lay_out<type.value>(values, fits, count, to); });
      }
    }
  });
}

void quantize_int8(const QuantizeParams& p, const void* weight, u8* packed, float* scales) {
  const i64 width = p.packed.columns;
  parallel_for(p.packed.rows, width, [&](i64 begin, i64 end) {
    const Scratch<float> staging(round_up(width, kLanes<float>));
    for (i64 row = begin; row < end; ++row) {
      const float* x = read_row<float>(matrix(weight, p.weight).at(row, 0).data, p.weight.dtype, 1, width, staging);
      const float absmax =
          reduce_row<Max, float>(width, [=](i64 i, auto count) BT_INLINE { return load(x + i, count).abs(); });
      const float scale = scales[row] = int8_scale(width > 0 ? absmax : 0);
      u8* to = packed + row * width;
      for_lanes<float>(width, [=](i64 i, auto count)
                                  BT_INLINE { store_int8(to + i, int8_code(load(x + i, count), V(scale)), count); });
    }
  });
}

}  // namespace bt::cpu::BT_ISA
