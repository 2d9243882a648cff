// The random stream of common/philox.h, many blocks at a time.
#pragma once
#include "common/portable.h"

namespace bt::cpu::BT_ISA {

// words[w * pitch + i] = word w of block blocks[i] of the stream, for i below n.
void stream_blocks(u64 key, u64 counter, const u64* blocks, i64 n, u32* words, i64 pitch);

}  // namespace bt::cpu::BT_ISA
