#include "ops/pointwise/binary_operands.h"

#include <ATen/native/TypeProperties.h>
#include <c10/core/DefaultDtype.h>

namespace bt {
namespace {

bool goes_anywhere(const Tensor& t) { return t.defined() && t.dim() == 0 && t.is_cpu(); }

Named on_the_device(std::initializer_list<Named> inputs, Named written) {
  for (const Named& input : inputs) {
    if (input.tensor && !goes_anywhere(*input.tensor)) return input;
  }
  return written.tensor ? written : *inputs.begin();
}

}  // namespace

Operands::Operands(const char* op, std::initializer_list<Named> inputs, Named written)
    : main_(on_the_device(inputs, written)), check(op, main_.name, *main_.tensor, Check::NoActivations{}) {
  const auto admit = [&](const Named& operand, bool by_value) {
    if (!by_value) check.device(operand.name, *operand.tensor);
    check.real_dtype(operand.name, operand.tensor->scalar_type(), by_value);
  };
  for (const Named& input : inputs) {
    if (input.tensor) admit(input, goes_anywhere(*input.tensor));
  }
  if (written.tensor) admit(written, false);
}

at::ScalarType Operands::promoted(Named first, const char* second_name, const PointwiseArg& second,
                                  bool to_floating) const {
  using at::native::update_result_type_state;
  const at::native::ResultTypeState state = update_result_type_state(*first.tensor, {});
  at::ScalarType dtype = at::native::result_type(second.tensor ? update_result_type_state(*second.tensor, state)
                                                               : update_result_type_state(second.number, state));
  if (to_floating && !at::isFloatingType(dtype)) dtype = c10::get_default_dtype_as_scalartype();
  check.real_dtype(first.tensor->scalar_type() == dtype ? first.name : second_name, dtype);
  return dtype;
}

void Operands::number(const char* name, const at::Scalar& value) const {
  if (value.isComplex()) check.fail(name, "must be real, got ", std::string_view(c10::str(value.toComplexDouble())));
}

}  // namespace bt
