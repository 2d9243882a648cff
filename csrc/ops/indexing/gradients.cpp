#include "host/gradient.h"

namespace bt {
namespace {

template <int kDim>
Tensors sum_backward(const Backward& call) {
  return {call.grad().unsqueeze(kDim).expand_symint(call.inputs[0].shape)};
}

template <int kDim>
Tensors concat_backward(const Backward& call) {
  Shape sizes;
  for (const Backward::Input& part : call.inputs) sizes.push_back(kDim < 0 ? part.shape.back() : part.shape[kDim]);
  return call.grad().split_with_sizes_symint(sizes, kDim);
}

Tensors split_backward(const Backward& call) {
  static const Op concat("concat_rows");
  return {concat(call.grads)};
}

Tensors save_indices(const Tensors& inputs, const Tensors&) { return {inputs[1]}; }

Tensor summed_by_index(const Tensor& rows, const Tensor& indices, const Backward::Input& table) {
  static const Op op("_embedding_backward");
  return op(rows, indices, table.shape[0]);
}

Tensors embedding_backward(const Backward& call) {
  return {summed_by_index(call.grad(), call.saved[0], call.inputs[0])};
}

Tensors embedding_double_backward(const Backward& call) {
  static const Op lookup("embedding_lookup");
  return {lookup(call.grad(), call.saved[0])};
}

Tensors gather_backward(const Backward& call) {
  const Backward::Input& x = call.inputs[0];
  if (x.shape.size() == 2 && call.saved[0].dim() == 1) return embedding_backward(call);
  const Tensor rows = call.grad().unsqueeze(-1).flatten(1);
  return {summed_by_index(rows, call.saved[0].reshape(-1), x).view_symint(x.shape)};
}

Tensors scatter_add_backward(const Backward& call) {
  static const Op gather("gather_rows");
  return {call.grad(), {}, call.inputs[2].wanted ? gather(call.grad(), call.saved[0]) : Tensor()};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define_gradient(m, "sum_rows", save_nothing, sum_backward<-1>);
  define_gradient(m, "sum_cols", save_nothing, sum_backward<-2>);
  define_gradient(m, "concat_rows", save_nothing, concat_backward<0>);
  define_gradient(m, "concat_batched_rows", save_nothing, concat_backward<-1>);
  define_gradient(m, "concat_nchw_channels", save_nothing, concat_backward<1>);
  define_gradient(m, "split_rows", save_nothing, split_backward);
  define_gradient(m, "embedding_lookup", save_indices, embedding_backward);
  define_gradient(m, "_embedding_backward", save_indices, embedding_double_backward);
  define_gradient(m, "gather_rows", save_indices, gather_backward);
  define_gradient(m, "scatter_rows_add", save_indices, scatter_add_backward);
}

}  // namespace bt
