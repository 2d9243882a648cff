// Packed weights, for ops of other families.
#pragma once
#include <string_view>

#include "common/blocks.h"
#include "host/check.h"

namespace bt {

// One of the GGUF types up to `last`.
QType parse_qtype(const Check& check, const char* name, std::string_view qtype, QType last = QType(kInt8 - 1));

// Returns how many values a row holds.
SymInt check_blocks(const Check& check, const char* name, const Tensor& blocks, QType type, std::string_view qtype);

// A packed matrix as kernels take it: consecutive bytes, and on a GPU blocks of an even size at even addresses.
struct PackedRows {
  PackedRows(const Check& check, const Tensor& t, QType type);

  TensorOperand described;
  Packed packed;
};

// y = x weight^T + bias, for checked arguments. `y` has rows that one stride walks.
void packed_linear_into(const Check& check, const Tensor& x, const Tensor& weight, QType type,
                        const OptionalTensor& scales, const OptionalTensor& bias, bool int8_activations,
                        const Tensor& y);

}  // namespace bt
