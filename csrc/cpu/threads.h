// ATen's thread pool and per-thread scratch memory, behind plain functions so that kernels need neither
// ATen's headers nor OpenMP.
#pragma once
#include <c10/util/FunctionRef.h>

#include "common/portable.h"

namespace bt::cpu {

// Below about this many elements, waking a second thread costs more than it saves.
inline constexpr i64 kGrain = 16384;

int thread_count();

// Splits [0, n) into one range per thread. `cost` is the work of one item, in elements.
void parallel_for(i64 n, i64 cost, c10::function_ref<void(i64 begin, i64 end)> body);

// Hands out tasks 0 to n - 1 in order, each to the next free thread. For uneven work: put the longest first.
void parallel_tasks(i64 n, i64 cost, c10::function_ref<void(i64 task)> body);

// While an instance exists, subnormal numbers are flushed to zero in the work that this thread gives to parallel_for
// and parallel_tasks.
//
// An Intel processor takes over a hundred cycles for a product that meets one. They are ordinary wherever a kernel
// multiplies by exp(x): a softmax weight is nearly subnormal once a score is 86 above the rest. Arm has no such
// penalty, and keeps them.
class FlushSubnormals {
 public:
  FlushSubnormals();
  ~FlushSubnormals();
  FlushSubnormals(const FlushSubnormals&) = delete;

 private:
  bool before_;
};

// Uninitialised, 64-byte aligned memory that the thread keeps between calls. Lifetimes must nest.
class ScratchBytes {
 public:
  explicit ScratchBytes(i64 bytes);
  ~ScratchBytes();
  ScratchBytes(const ScratchBytes&) = delete;

 protected:
  void* data_;
};

template <typename T>
class Scratch : ScratchBytes {
 public:
  BT_FN explicit Scratch(i64 count) : ScratchBytes(count * i64(sizeof(T))) {}
  BT_FN ~Scratch() = default;
  BT_FN operator T*() const { return static_cast<T*>(data_); }
  BT_FN T* get() const { return *this; }
};

}  // namespace bt::cpu
