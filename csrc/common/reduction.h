// What the reduction engines of all back ends are given. A slice is a run of elements that is reduced together, such as
// a row of a softmax. An engine makes a few passes over each slice. In each it adds up some terms, and in the last it
// may also write an output for each element. A reduction functor (see common/functor.h) has this form:
//
//   struct SubtractMean {
//     BT_INPUTS(x)
//     BT_SUMS(x)
//     BT_SUMS_PER_PASS(1, 0)  // two passes, of which the first adds up one term
//     BT_STATE(mean)
//     BT_OUTPUTS(y)
//     BT_EACH_ELEMENT {
//       if (pass == 0) term.x = in.x;
//       if (pass == 1) out.y = in.x - state.mean;
//     }
//     BT_BETWEEN_PASSES {  // runs before the first pass, between any two, and after the last
//       if (passes_done == 1) state.mean = total.x / length;
//     }
//   };
//
// It is listed, inside namespace bt, with BT_REDUCTION, for lanes that run along a slice, or with
// BT_REDUCTION_BOTH_WAYS, for lanes that may also run across neighbouring slices.
//
// It may have kOptions, of those below. Two optional constants speed up the CPU: kUsualModes (see cpu/modes.h), and
// kLight, for a functor that does so little that it should read bfloat16 in each pass instead of converting it once.
#pragma once
#include "common/pointwise.h"
#include "common/vec_math.h"

// `slice`: inputs that have one value for each slice.
#define BT_SLICE_INPUTS(...) BT_GROUP(SliceInputs, BT_COUNT(__VA_ARGS__), __VA_ARGS__)
// `term` for an element, and `total` once a pass has added those up. Each pass takes the next few fields.
#define BT_SUMS(...) BT_GROUP(Sums, BT_COUNT(__VA_ARGS__), __VA_ARGS__)
// `state`: what is worked out between passes, for the elements of later ones.
#define BT_STATE(...) BT_GROUP(State, BT_COUNT(__VA_ARGS__), __VA_ARGS__)
// `result`: outputs that have one value for each slice.
#define BT_RESULTS(...) BT_GROUP(Results, BT_COUNT(__VA_ARGS__), __VA_ARGS__)

#define BT_SUMS_PER_PASS(...)                   \
  BT_CONST int kPasses = BT_COUNT(__VA_ARGS__); \
  static BT_FN constexpr int sums_in(int pass) { return nth_of(pass, __VA_ARGS__); }

#define BT_EACH_ELEMENT                                                                                 \
  template <typename V, typename Groups>                                                                \
  static BT_FN void each_element(BT_UNUSED int pass, BT_READS(Inputs) in, BT_READS(SliceInputs) slice,  \
                                 BT_READS(Scalars) scalar, BT_READS(Modes) mode, BT_READS(State) state, \
                                 BT_READS(Sums) total, BT_UNUSED BT_LOCAL const V& position,            \
                                 BT_UNUSED BT_LOCAL V& cached, BT_WRITES(Sums) term, BT_WRITES(Outputs) out)

#define BT_BETWEEN_PASSES                                                                                       \
  template <typename V, typename Groups>                                                                        \
  static BT_FN void between_passes(BT_UNUSED int passes_done, BT_UNUSED BT_LOCAL const V& length,               \
                                   BT_READS(SliceInputs) slice, BT_READS(Scalars) scalar, BT_READS(Modes) mode, \
                                   BT_READS(Sums) total, BT_WRITES(State) state, BT_WRITES(Results) result)

namespace bt {

// The most that a call or a functor can have.
BT_CONST int kReductionDims = 3, kReductionInputs = 5, kReductionSliceInputs = 7, kReductionOutputs = 2,
             kReductionResults = 5, kReductionSums = 6, kReductionState = 5;

// The bits of kOptions.
BT_CONST int kFirstSumIsMax = 1;  // the first pass takes the largest of its term, ignoring NaN
BT_CONST int kCachesElement = 2;  // the pass before the last sets `cached`, for cached_or() in the last
BT_CONST int kUsesPosition = 4;   // the functor reads `position`, the element's index in its slice

struct ReductionOperand {
  i64 first;
  i64 stride[kReductionDims];  // between slices, innermost first
  i64 step;                    // along a slice; for a result, between its chunks
  i64 group;                   // how many neighbouring slices share one value of a slice input
  DType dtype;                 // kAbsent: an input that is `number` everywhere, or an output that is not wanted
  int vectorizable;            // as in Operand, for the dimension that lanes run along
  Number number;
};

// A long slice may be cut into chunks, each of which counts as a slice of its own.
struct ReductionParams {
  i64 size[kReductionDims];
  i64 length, chunk, chunks;
  ReductionOperand in[kReductionInputs], slice_in[kReductionSliceInputs], out[kReductionOutputs],
      result[kReductionResults];
  Number scalar[kPointwiseScalars];
  int mode[2];
  DType arithmetic;
  int across;  // lanes run across neighbouring slices
};

// What an engine holds for a slice, and for an element.
template <typename V>
struct Slice {
  V length;
  V in[kReductionSliceInputs], total[kReductionSums], state[kReductionState], result[kReductionResults];
};

template <typename V>
struct Element {
  V in[kReductionInputs], position, cached;
  V term[kReductionSums], out[kReductionOutputs];
#if defined(BT_PORTABLE)
  // As a call, this clears all the vectors at each step, which takes as long as the functor does.
  __attribute__((always_inline)) Element() {}
#endif
};

BT_FN constexpr int nth_of(int n, int first, int second = 0, int third = 0) {
  return n == 0 ? first : n == 1 ? second : third;
}

BT_GROUP_OF(SliceInputs)
BT_GROUP_OF(Sums)
BT_GROUP_OF(State)
BT_GROUP_OF(Results)

template <typename Functor, typename = void>
struct OptionsOf {
  BT_CONST int value = 0;
};
template <typename Functor>
struct OptionsOf<Functor, typename VoidIfValid<decltype(Functor::kOptions + 0)>::type> {
  BT_CONST int value = Functor::kOptions;
};

template <typename Functor, typename V>
struct ReductionGroups {
  typedef typename InputsOf<Functor, V>::type Inputs;
  typedef typename SliceInputsOf<Functor, V>::type SliceInputs;
  typedef typename ScalarsOf<Functor, V>::type Scalars;
  typedef typename ModesOf<Functor, int>::type Modes;
  typedef typename SumsOf<Functor, V>::type Sums;
  typedef typename StateOf<Functor, V>::type State;
  typedef typename OutputsOf<Functor, V>::type Outputs;
  typedef typename ResultsOf<Functor, V>::type Results;
};

// How an engine sees a functor.
template <typename Functor>
struct Passes {
  BT_CONST int kInputs = Arity<Functor>::kInputs, kOutputs = Arity<Functor>::kOutputs;
  BT_CONST int kSliceInputs = SliceInputsOf<Functor, float>::type::kCount,
               kResults = ResultsOf<Functor, float>::type::kCount;
  BT_CONST int kPasses = Functor::kPasses, kOptions = OptionsOf<Functor>::value;
  static_assert(kPasses <= 3 && kInputs <= kReductionInputs && kOutputs <= kReductionOutputs &&
                    kResults <= kReductionResults && SumsOf<Functor, float>::type::kCount <= kReductionSums &&
                    StateOf<Functor, float>::type::kCount <= kReductionState &&
                    ScalarsOf<Functor, float>::type::kCount <= kPointwiseScalars,
                "the functor has more passes or fields than the engines hold");

  // A pass adds up sums_in(pass) fields, from first_sum(pass) on.
  static BT_FN constexpr int sums_in(int pass) { return Functor::sums_in(pass); }
  static BT_FN constexpr int first_sum(int pass) { return nth_of(pass, 0, sums_in(0), sums_in(0) + sums_in(1)); }
  static BT_FN constexpr bool adds_up(int pass, int sum) {
    return sum >= first_sum(pass) && sum < first_sum(pass) + sums_in(pass);
  }

  template <typename V>
  static BT_FN void each_element(int pass, BT_LOCAL const Slice<V>& slice, BT_LOCAL Element<V>& e,
                                 BT_LOCAL const Arguments<V>& args) {
    typedef ReductionGroups<Functor, V> G;
    Functor::template each_element<V, G>(
        pass, named<typename G::Inputs>(e.in), named<typename G::SliceInputs>(slice.in),
        named<typename G::Scalars>(args.scalar), named<typename G::Modes>(args.mode),
        named<typename G::State>(slice.state), named<typename G::Sums>(slice.total), e.position, e.cached,
        named<typename G::Sums>(e.term), named<typename G::Outputs>(e.out));
  }

  template <typename V>
  static BT_FN void between_passes(int passes_done, BT_LOCAL Slice<V>& slice, BT_LOCAL const Arguments<V>& args) {
    typedef ReductionGroups<Functor, V> G;
    Functor::template between_passes<V, G>(passes_done, slice.length, named<typename G::SliceInputs>(slice.in),
                                           named<typename G::Scalars>(args.scalar), named<typename G::Modes>(args.mode),
                                           named<typename G::Sums>(slice.total), named<typename G::State>(slice.state),
                                           named<typename G::Results>(slice.result));
  }
};

// A CPU keeps a value for each element from one pass to the next. A GPU has no room, and computes it again.
BT_FN float cached_or(float, float recomputed) { return recomputed; }
template <typename V>
BT_FN V cached_or(V cached, V) {
  return cached;
}

// `value` where the condition is not 0, and else `otherwise`. Unlike a product with a mask, this hides a NaN.
template <typename V>
BT_FN V where(V condition, V value, V otherwise) {
  return math::select(condition == V(0), otherwise, value);
}

}  // namespace bt
