// Argument checks. Every failure reads "brotensor::<op>: <argument> <what is wrong, with the value>".
// Sizes are symbolic throughout, so that the same checks run in the fake kernel.
#pragma once
#include <ATen/core/Tensor.h>

#include <initializer_list>
#include <string>
#include <string_view>

#include "common/activation.h"
#include "host/gpu_launch.h"
#include "host/tensors.h"

namespace bt {

// Where a call runs. A fake call, which only traces shapes, stops once its outputs are allocated.
enum class Target { fake, cpu, gpu };

// Part of a message, formatted only on failure.
struct Text {
  template <std::integral Integer>
  Text(Integer value) : text(std::to_string(value)) {}
  Text(const char* value) : text(value) {}
  Text(std::string_view value) : text(value) {}
  Text(double value);
  Text(const SymInt& value);
  Text(c10::SymIntArrayRef shape);
  Text(at::ScalarType dtype);
  Text(at::Device device);

  std::string text;
};

// A condition on sizes. One that cannot be decided while tracing becomes an assertion in the graph.
inline bool holds(const c10::SymBool& condition) { return condition.expect_true(__FILE__, __LINE__); }
inline bool holds(bool condition) { return condition; }

class Check {
 public:
  // `main` is the op's main floating input. The other arguments' devices and dtypes are checked against its.
  Check(const char* op, const char* name, const Tensor& main);
  // For an op with no floating input: `first` gives the device, and the dtype is taken to be float32.
  struct NoActivations {};
  Check(const char* op, const char* name, const Tensor& first, NoActivations);

  Target target() const { return target_; }
  bool fake() const { return target_ == Target::fake; }
  bool on_cpu() const { return target_ == Target::cpu; }

  template <typename... Parts>
  [[noreturn]] void fail(const char* name, const Parts&... parts) const {
    raise(name, {Text(parts)...});
  }

  template <typename Condition, typename... Parts>
  void that(const Condition& condition, const char* name, const Parts&... parts) const {
    if (C10_UNLIKELY(!holds(condition))) fail(name, parts...);
  }

  void device(const char* name, const Tensor& t) const;

  // Each of these also checks the device.
  void floating(const char* name,
                const Tensor& t) const;  // the main dtype, or one of the two is float32 and the other half
  void dtype(const char* name, const Tensor& t, at::ScalarType dtype) const;
  void indices(const char* name, const Tensor& t) const;
  void per_sequence(const char* name, const Tensor& t,
                    const SymInt& batch) const;  // int32 or int64, of shape [batch] or []; a 0-d one may be on the CPU

  // `form` names the dimensions, as in "[B, L, H, D]".
  void rank(const char* name, const Tensor& t, i64 rank, const char* form) const;
  void has_last_dim(const char* name, const Tensor& t) const;
  void shape(const char* name, const Tensor& t, c10::SymIntArrayRef shape) const;

  // floating() and shape(), if the tensor is given.
  void floating(const char* name, const OptionalTensor& t, c10::SymIntArrayRef shape) const;

  // If it is given, it is bool and broadcasts to the shape.
  void mask(const char* name, const OptionalTensor& t, c10::SymIntArrayRef shape) const;

  // An int64 [key, counter].
  void rng(const Tensor& t) const;

  // dtype() and shape(), both as `other` has them.
  void same_dtype_and_shape(const char* name, const Tensor& t, const Tensor& other) const;

  // The shape that two shapes broadcast to.
  Shape broadcast(const char* name, c10::SymIntArrayRef shape, const char* other_name, c10::SymIntArrayRef other) const;

  // Any dtype that the pointwise engines read and write. A GPU takes float64 only for a number that is passed by value.
  void real_dtype(const char* name, at::ScalarType dtype, bool by_value = false) const;

  // For ops that have no float64 form.
  void float32_or_half(const char* name, at::ScalarType dtype) const;

  void finite(const char* name, double value) const;
  void at_least(const char* name, double value, double low) const;  // and finite
  void probability(const char* name, double value) const;
  Activation activation(const char* name, std::string_view value) const;

  // The first index outside [low, high]. GPU tensors are not read: a GPU kernel reports a bad index itself, later.
  std::optional<i64> first_out_of_range(const Tensor& indices, i64 low, i64 high) const;
  void row_indices(const char* name, const Tensor& indices, i64 rows) const;

  // For an argument that is written: no two of its elements, and none of it and of `other`, share memory.
  void writable(const char* name, const Tensor& t) const;
  void no_overlap(const char* name, const Tensor& t, const char* other_name, const Tensor& other) const;
  // For a pointwise op, which may write each element where it read it.
  void no_partial_overlap(const char* name, const Tensor& t, const char* other_name, const Tensor& other) const;

 private:
  [[noreturn]] void raise(const char* name, std::initializer_list<Text> parts) const;

  const char* op_;
  const char* main_name_;
  at::Device device_;
  at::ScalarType dtype_;
  Target target_;
};

}  // namespace bt
