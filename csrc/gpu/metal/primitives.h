// gpu/host_primitives.h for Metal.
#pragma once
#include "common/portable.h"

#define BT_KERNEL(...)

namespace bt {
namespace gpu {

// The layout of the buffer that torch reads, and raises from, when it next synchronises.
struct ErrorRecord {
  char file[128], function[128], message[250];
  u32 line;
};

struct ErrorLog {
  metal::atomic_uint count;
  ErrorRecord records[30];
};

struct Place {
  i64 block;
  int rank;
  device ErrorLog* errors;  // null with a torch that has no such buffer
};

typedef metal::uint4 Words;

BT_FN void barrier() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }
BT_FN void warp_barrier() { metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup); }
BT_FN u32 shuffle_bits(u32 value, int lane) { return metal::simd_shuffle(value, u16(lane)); }
BT_FN u32 shuffle_bits_xor(u32 value, int mask) { return metal::simd_shuffle_xor(value, u16(mask)); }
BT_FN int warp_uniform(int value) { return value; }
BT_FN int afresh(int value) { return value; }

BT_FN u32 shared_add(threadgroup u32* target, u32 value) {
  return metal::atomic_fetch_add_explicit((threadgroup metal::atomic_uint*)target, value, metal::memory_order_relaxed);
}

BT_FN void global_add(device float* target, float value) {
  metal::atomic_fetch_add_explicit((device metal::atomic_float*)target, value, metal::memory_order_relaxed);
}

BT_FN void global_add_pair(device float* target, float first, float second) {
  global_add(target, first);
  global_add(target + 1, second);
}

BT_FN void touch(device const void*, int) {}

inline void report(Place at, constant const char* message, i64 value) {
  if (!at.errors) return;
  const u32 slot = metal::atomic_fetch_add_explicit(&at.errors->count, 1u, metal::memory_order_relaxed);
  if (slot >= 30) return;
  device ErrorRecord& record = at.errors->records[slot];
  int length = 0;
  for (; message[length] && length < 220; ++length) record.message[length] = message[length];
  if (value < 0) record.message[length++] = '-';
  const u64 magnitude = value < 0 ? u64(0) - u64(value) : u64(value);
  u64 unit = 1;
  while (magnitude / unit >= 10) unit *= 10;
  for (; unit > 0; unit /= 10) record.message[length++] = char('0' + magnitude / unit % 10);
  record.message[length] = record.file[0] = record.function[0] = 0;
  record.line = 0;
}

}  // namespace gpu
}  // namespace bt
