// Devices, broadcasting and type promotion, for the built-in binary ops and for users'.
#pragma once
#include "host/pointwise.h"

namespace bt {

struct Named {
  const char* name;
  const Tensor* tensor;  // null if the argument is absent, or a number
};

// Checks the devices and dtypes of some operands. A 0-d CPU tensor goes with any device.
class Operands {
 public:
  // `written`, if there is one, must be on the others' device whatever its rank.
  Operands(const char* op, std::initializer_list<Named> inputs, Named written = {});

  // An operand on the device that computes.
  const Tensor& like() const { return *main_.tensor; }

  // torch's result type of two operands, the second of which may be a number.
  at::ScalarType promoted(Named first, const char* second_name, const PointwiseArg& second,
                          bool to_floating = false) const;

  void number(const char* name, const at::Scalar& value) const;

 private:
  Named main_;

 public:
  const Check check;
};

}  // namespace bt
