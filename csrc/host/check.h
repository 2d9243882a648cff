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

// Who computes a call. A fake call stops once its outputs are allocated.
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
  // `main` is the op's main activations: floating, and the measure of the other arguments' device and dtype.
  Check(const char* op, const char* name, const Tensor& main);
  // For an op that has none: `first` gives the device, and float32 stands in for the dtype.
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
  void counts(const char* name, const Tensor& t,
              const SymInt& batch) const;  // indices [batch] or [], that one maybe on the CPU

  // `form` names the dimensions, as in "[B, L, H, D]".
  void rank(const char* name, const Tensor& t, i64 rank, const char* form) const;
  void has_rows(const char* name, const Tensor& t) const;
  void shape(const char* name, const Tensor& t, c10::SymIntArrayRef shape) const;

  // floating() and shape(), if the tensor is given.
  void floating(const char* name, const OptionalTensor& t, c10::SymIntArrayRef shape) const;

  // If it is given, it is bool and broadcasts to the shape.
  void mask(const char* name, const OptionalTensor& t, c10::SymIntArrayRef shape) const;

  // An int64 [key, counter].
  void rng(const Tensor& t) const;

  // dtype() and shape(), both as `other` has them.
  void twin(const char* name, const Tensor& t, const Tensor& other) const;

  // The shape that two shapes broadcast to.
  Shape broadcast(const char* name, c10::SymIntArrayRef shape, const char* other_name, c10::SymIntArrayRef other) const;

  // Any dtype that the pointwise engines read and write. Float64 is not one on a GPU, unless it travels by value.
  void real(const char* name, at::ScalarType dtype, bool by_value = false) const;

  // For ops that have no float64 form.
  void narrow(const char* name, at::ScalarType dtype) const;

  void finite(const char* name, double value) const;
  void at_least(const char* name, double value, double low) const;  // and finite
  void fraction(const char* name, double value) const;
  Activation activation(const char* name, std::string_view value) const;

  // The first index outside [low, high]. Only CPU kernels' are read: a GPU kernel reports its own, late.
  std::optional<i64> outside(const Tensor& indices, i64 low, i64 high) const;
  void names_rows(const char* name, const Tensor& indices, i64 rows) const;

  // For an argument that is written: no two of its elements, and none of it and of `other`, share memory.
  void writable(const char* name, const Tensor& t) const;
  void apart(const char* name, const Tensor& t, const char* other_name, const Tensor& other) const;
  // For a pointwise op, which may write each element where it read it.
  void apart_or_same(const char* name, const Tensor& t, const char* other_name, const Tensor& other) const;

 private:
  [[noreturn]] void raise(const char* name, std::initializer_list<Text> parts) const;

  const char* op_;
  const char* main_name_;
  at::Device device_;
  at::ScalarType dtype_;
  Target target_;
};

}  // namespace bt
