// One element, from any real dtype to a type that functors compute in, and back, as torch converts it.
#pragma once
#include "common/scalar.h"

namespace bt {

// Storage, as f16 and bf16 are: Metal does not fix the size of its bool in a buffer.
enum class b8 : u8 {};

template <typename A, typename T>
BT_FN A from_storage(A, T x) {
  return A(x);
}
template <typename A>
BT_FN A from_storage(A, f16 x) {
  return A(widen(x));
}
template <typename A>
BT_FN A from_storage(A, bf16 x) {
  return A(widen(x));
}
template <typename A>
BT_FN A from_storage(A, b8 x) {
  return A(u8(x) != 0);
}

// Floats are truncated to integers, and integers wrap.
template <typename T, typename A>
BT_FN T to_storage(T, A x) {
  return sizeof(T) < 4 ? T(int(x)) : T(x);
}
template <typename A>
BT_FN f16 to_storage(f16, A x) {
  return to_f16(float(x));
}
template <typename A>
BT_FN bf16 to_storage(bf16, A x) {
  return to_bf16(float(x));
}
template <typename A>
BT_FN b8 to_storage(b8, A x) {
  return b8(u8(x != A(0)));
}

}  // namespace bt
