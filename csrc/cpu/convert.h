// Between a block of any real dtype and dense values of float, double, int or i64.
#pragma once
#include "cpu/block.h"

namespace bt::cpu::BT_ISA {

// to[r * columns + c] = from(r, c). Less than a vector past the end may be overwritten.
template <typename A>
void gather(const Block& from, i64 rows, i64 columns, A* to);

// The reverse.
template <typename A>
void scatter(const A* from, i64 rows, i64 columns, const Block& to);

}  // namespace bt::cpu::BT_ISA
