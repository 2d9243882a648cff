// Matrix products on a GPU that go to ATen's GEMM, which is cuBLAS on CUDA, and that round once.
#pragma once
#include "common/activation.h"
#include "host/tensors.h"

namespace bt {

// a[m, depth] b[depth, n] in float32. Two half operands go through tensor cores where ATen has that product.
Tensor float32_product(const Tensor& a, const Tensor& b);

// What is done to the sums of a product: activation(sums * scales + bias), with a scale and a bias for each column.
struct Epilogue {
  OptionalTensor scales = {}, bias = {};
  Activation activation = kIdentity;
  Tensor pre = {};  // if defined, it is laid out as y is, and gets the activation's argument
};

// y[m, n] = epilogue(sums), for dense float32 sums of that shape, or a stack of them that is added up first.
void finish_product(const Tensor& sums, const Epilogue& epilogue, const Tensor& y);

// y[m, n] = epilogue(a b). The operands have one dtype.
void product_by_aten(const Tensor& a, const Tensor& b, const Epilogue& epilogue, Tensor y);

}  // namespace bt
