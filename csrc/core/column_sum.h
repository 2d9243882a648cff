#pragma once
#include "core/check.h"

namespace bt {

// A sum over rows is taken in chunks, side by side, and then over the chunks. How many there are depends on
// the shape alone, so the bits do not depend on the thread count.
i64 chunks_for(const Check& check, i64 rows, i64 width);

// out[width] = the sum of partials[chunks, width].
void sum_chunks(const Check& check, const Tensor& partials, const Tensor& out);

}  // namespace bt
