#pragma once
#include "cpu/block.h"
#include "cpu/threads.h"

namespace bt::cpu::BT_ISA {

// Buffers consecutive parts of a dense result, so that a kernel can store whole vectors of A however short its rows
// are. They are rounded to the result's dtype and written together.
template <typename A>
class WriteBuffer {
 public:
  WriteBuffer(void* data, DType dtype, i64 longest)
      : data_(data), dtype_(dtype), capacity_(max<i64>(longest, 1024)), buffer_(capacity_ + 2 * kLanes<A>) {}
  ~WriteBuffer() { flush(); }

  // Room for elements `at` to `at + n`. A caller that `overruns` may clobber up to two vectors after them.
  BT_FN A* reserve(i64 at, i64 n, bool overruns) {
    if (!overruns && dtype_ == DTypeOf<A>::value) return static_cast<A*>(data_) + at;
    if (at != first_ + count_ || count_ + n > capacity_) {
      flush();
      first_ = at;
    }
    count_ += n;
    return buffer_ + (count_ - n);
  }

 private:
  void flush() {
    write_row<A>(buffer_, count_, advance(data_, dtype_, first_), dtype_);
    count_ = 0;
  }

  void* const data_;
  const DType dtype_;
  const i64 capacity_;
  const Scratch<A> buffer_;
  i64 first_ = 0, count_ = 0;
};

}  // namespace bt::cpu::BT_ISA
