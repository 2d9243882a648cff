// A functor is the arithmetic of an op, written once for a type V that is a GPU thread's float or a CPU vector. An
// engine supplies the rest: strides, dtypes and threads. common/pointwise.h and common/reduction.h show the two kinds.
//
// A functor names its operands in groups, in the order in which the host function passes them. It leaves out a group
// that it does not need. An engine holds each group as an array, and `named` lays the fields over that.
#pragma once
#include "common/portable.h"

#define BT_INPUTS(...) BT_GROUP(Inputs, BT_COUNT(__VA_ARGS__), __VA_ARGS__)    // `in`: one element of each tensor
#define BT_OUTPUTS(...) BT_GROUP(Outputs, BT_COUNT(__VA_ARGS__), __VA_ARGS__)  // `out`: likewise
#define BT_SCALARS(...) BT_GROUP(Scalars, BT_COUNT(__VA_ARGS__), __VA_ARGS__)  // `scalar`: the op's numbers
#define BT_MODES(...) BT_GROUP(Modes, BT_COUNT(__VA_ARGS__), __VA_ARGS__)      // `mode`: ints that choose a branch

// For a template, some of whose instantiations use only the first `count` fields.
#define BT_FIRST_INPUTS(count, ...) BT_GROUP(Inputs, count, __VA_ARGS__)
#define BT_FIRST_OUTPUTS(count, ...) BT_GROUP(Outputs, count, __VA_ARGS__)

#define BT_GROUP(Group, count, ...) \
  template <typename V>             \
  struct Group {                    \
    BT_CONST int kCount = count;    \
    V __VA_ARGS__;                  \
  };

// How many arguments there are, from one to seven.
#define BT_COUNT(...) BT_EIGHTH(__VA_ARGS__, 7, 6, 5, 4, 3, 2, 1, 0)
#define BT_EIGHTH(a, b, c, d, e, f, g, h, ...) h

// Defines GroupOf<Functor, V>::type: the functor's group of that name, or NoFields.
#define BT_GROUP_OF(Group)                                                                        \
  template <typename Functor, typename V, typename = void>                                        \
  struct Group##Of {                                                                              \
    typedef NoFields type;                                                                        \
  };                                                                                              \
  template <typename Functor, typename V>                                                         \
  struct Group##Of<Functor, V, typename VoidIfValid<typename Functor::template Group<V>>::type> { \
    typedef typename Functor::template Group<V> type;                                             \
  };

// A functor's parameter for one of its groups, of which `Groups` has the types.
#define BT_READS(Group) BT_UNUSED BT_LOCAL const typename Groups::Group&
#define BT_WRITES(Group) BT_UNUSED BT_LOCAL typename Groups::Group&

namespace bt {

struct NoFields {
  BT_CONST int kCount = 0;
};

template <typename T>
struct VoidIfValid {
  typedef void type;
};

BT_GROUP_OF(Inputs)
BT_GROUP_OF(Outputs)
BT_GROUP_OF(Scalars)
BT_GROUP_OF(Modes)

template <typename Functor>
struct Arity {
  BT_CONST int kInputs = InputsOf<Functor, float>::type::kCount, kOutputs = OutputsOf<Functor, float>::type::kCount;
};

template <typename Group, typename V>
BT_FN BT_LOCAL const Group& named(BT_LOCAL const V* values) {
  return *(BT_LOCAL const Group*)values;
}
template <typename Group, typename V>
BT_FN BT_LOCAL Group& named(BT_LOCAL V* values) {
  return *(BT_LOCAL Group*)values;
}

}  // namespace bt
