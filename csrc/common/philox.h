// Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and the stream that every random op reads.
#pragma once
#include "common/portable.h"

namespace bt {

BT_CONST u32 kPhiloxFactor0 = 0xD2511F53u, kPhiloxFactor1 = 0xCD9E8D57u;
BT_CONST u32 kPhiloxBump0 = 0x9E3779B9u, kPhiloxBump1 = 0xBB67AE85u;

struct PhiloxBlock {
  u32 word[4];
};

BT_FN PhiloxBlock philox(u64 key, u64 counter_low, u64 counter_high) {
  u32 c0 = u32(counter_low), c1 = u32(counter_low >> 32), c2 = u32(counter_high), c3 = u32(counter_high >> 32);
  u32 k0 = u32(key), k1 = u32(key >> 32);
  BT_UNROLL
  for (int round = 0; round < 10; ++round) {
    const u64 first = u64(kPhiloxFactor0) * c0, second = u64(kPhiloxFactor1) * c2;
    c0 = u32(second >> 32) ^ c1 ^ k0;
    c1 = u32(second);
    c2 = u32(first >> 32) ^ c3 ^ k1;
    c3 = u32(first);
    k0 += kPhiloxBump0;
    k1 += kPhiloxBump1;
  }
  return {{c0, c1, c2, c3}};
}

// Words 4 block to 4 block + 3 of the stream (key, counter). The sum carries into the counter's upper half.
BT_FN PhiloxBlock stream_block(u64 key, u64 counter, u64 block) {
  const u64 low = counter + block;
  return philox(key, low, u64(low < counter));
}

// Uniform i of the stream is these 24 bits times 2^-24.
BT_FN u32 uniform_bits(u64 key, u64 counter, u64 i) {
  const PhiloxBlock b = stream_block(key, counter, i >> 2);
  const u32 low = i & 1 ? b.word[1] : b.word[0], high = i & 1 ? b.word[3] : b.word[2];
  return (i & 2 ? high : low) >> 8;
}

}  // namespace bt
