#include "ops/quant/quant_ops.h"

#include <bit>

#include "host/gemm.h"
#include "host/library.h"
#include "host/settings.h"
#include "ops/quant/convert_gpu.h"
#include "ops/quant/few_rows_gpu.h"
#include "ops/quant/staged_gpu.h"

namespace bt {
namespace {

#define BT_NAME(name) #name,
constexpr std::string_view kTypeNames[] = {BT_TUNED_TYPES(BT_NAME) BT_OTHER_TYPES(BT_NAME)};
#undef BT_NAME

// Calls body(integral_constant<type>).
void with_qtype(QType type, const auto& body) {
  [&]<int... kTypes>(std::integer_sequence<int, kTypes...>) {
    ((type == kTypes ? body(std::integral_constant<QType, QType(kTypes)>{}) : void()), ...);
  }(std::make_integer_sequence<int, kInt8 + 1>{});
}

void check_int8(const Check& check, const Tensor& weight, const Tensor& scales) {
  check.dtype("weight", weight, at::kChar);
  check.rank("weight", weight, 2, "[out, in]");
  check.floating("scales", scales);
  check.shape("scales", scales, {weight.sym_size(0)});
}

enum class Method { exact, integer, backward };

void launch_on_cpu(Method method, const PackedLinearParams& p, const auto&... tensors) {
  const auto& integer = p.weight.type == kInt8 ? cpu::int8_linear : cpu::integer_linear;
  cpu::launch(method == Method::exact     ? cpu::packed_linear
              : method == Method::integer ? integer
                                          : cpu::packed_backward,
              p, tensors...);
}

template <bool kBackward>
void launch_tiled(const PackedLinearParams& p, const TensorOperand& x, const TensorOperand& weight,
                  const OptionalTensor& scales, const OptionalTensor& bias, const Tensor& y) {
  const Epilogue epilogue = {.scales = kBackward ? std::nullopt : scales, .bias = bias};
  product_by_gemm(p.x.dtype, x.tensor.size(-1), epilogue, y.view({p.rows, y.size(-1)}),
                  [&]<typename T>(T, auto side, gpu::GemmShape shape, const Tensor& partials) {
                    gpu::launch<gpu::PackedTiled<T, side, kBackward>>(gemm_blocks(shape, side), {p, shape}, x, weight,
                                                                      scales, bias, y, partials);
                  });
}

constexpr bool has_own_tiles(QType type) { return is_tuned(type) || type == kInt8; }

bool suits_fragments(const PackedLinearParams& p) {
  return p.rows <= gpu::kFragment && has_own_tiles(p.weight.type) && p.x.dtype != kF32 &&
         p.weight.columns % kGroupSize == 0 && gpu::is_dense(p.x, p.weight.columns);
}

void launch_on_fragments(const PackedLinearParams& p, const TensorOperand& x, const TensorOperand& weight,
                         const OptionalTensor& scales, const OptionalTensor& bias, const Tensor& y) {
  // The depth is split until a large GPU has two blocks for each multiprocessor.
  constexpr i64 kBlocks = 256;
  const QType type = p.weight.type;
  const i64 blocks = ceil_div(p.weight.rows, gpu::kFragment);
  const i64 slabs = ceil_div(p.weight.columns / kGroupSize, gpu::staged_groups(type));
  const int splits = int(max<i64>(min(kBlocks / blocks, slabs), 1));
  const Tensor partials = splits > 1 ? allocate(y, {splits, p.rows, p.weight.rows}, at::kFloat) : Tensor();
  gpu::with_half_type(p.x.dtype, [&]<typename T>(T) {
    with_qtype(type, [&](auto constant) {
      constexpr QType kType = constant.value;
      if constexpr (kType == kQ4_K || kType == kQ5_K) {
        if (splits == 1 && p.rows <= gpu::kGemvMostRows && p.weight.alignment >= 8)
          return gpu::launch<gpu::PackedOnFragments<T, kType>>(blocks, p, x, weight, scales, bias, y);
      }
      if constexpr (has_own_tiles(kType))
        gpu::launch<gpu::PackedStaged<T, kType>>(blocks * splits, {p, splits}, x, weight, scales, bias, y, partials);
    });
  });
  if (splits > 1) finish_product(partials, {scales, bias}, y.view({p.rows, p.weight.rows}));
}

void launch_on_gpu(Method method, const PackedLinearParams& p, const auto&... tensors) {
  if (method == Method::backward) return launch_tiled<true>(p, tensors...);
  if (suits_fragments(p)) return launch_on_fragments(p, tensors...);
  if (p.rows > gpu::kGemvMostRows) return launch_tiled<false>(p, tensors...);
  const i64 blocks = gpu::gemv_blocks(p.rows, p.weight.rows);
  with_qtype(p.weight.type, [&](auto type) {
    if constexpr (has_own_tiles(type.value)) {
      if (p.rows == 1) return gpu::launch<gpu::PackedFewRows<type.value, 1>>(blocks, p, tensors...);
    }
    gpu::launch<gpu::PackedFewRows<type.value, 4>>(blocks, p, tensors...);
  });
}

// In x's dtype.
Tensor expanded(const Check& check, const Tensor& x, const Tensor& weight, QType type, const OptionalTensor& scales) {
  const PackedRows w(check, weight, type);
  const Tensor out = allocate(x, {w.packed.rows, w.packed.columns});
  const PackedLinearParams p = {0, w.packed, {}, describe(scales), {}, describe(out)};
  gpu::launch<gpu::ExpandWeight>(gpu::flat_blocks(w.packed.rows, w.packed.columns), p, w.described, scales, out);
  return out;
}

// Expands the weight a panel at a time for ATen's GEMM. A panel gives whole columns of y, so no sum spans two.
void multiply_by_panels(const Check& check, Method method, const Tensor& x, const Tensor& weight, QType type,
                        const OptionalTensor& scales, const OptionalTensor& bias, const Tensor& y) {
  constexpr i64 kPanelValues = 1 << 24, kMaxBlock = 256;
  const i64 rows = row_count(x), depth = x.size(-1), columns = y.size(-1);
  const i64 maximum = round_up(ceil_div(kPanelValues, depth), kMaxBlock);
  const Tensor left = x.reshape({rows, depth}), result = y.view({rows, columns});
  for (i64 first = 0; first < columns; first += maximum) {
    const i64 count = min(maximum, columns - first);
    const Tensor part = result.narrow(1, first, count);
    if (method == Method::backward) {
      const auto bytes = [&](i64 values) {
        return type == kInt8 ? values : values / block_values(type) * block_bytes(type);
      };
      const Tensor panel = expanded(check, x, weight.narrow(1, bytes(first), bytes(count)), type, scales);
      product_by_aten(left, panel, {}, part);
    } else {
      // An int8 weight is exact in a half type, and its scales wait for the sums.
      const auto share = [&](const OptionalTensor& t) { return given(t) ? t->narrow(0, first, count) : Tensor(); };
      const Tensor panel = expanded(check, x, weight.narrow(0, first, count), type, std::nullopt);
      product_by_aten(left, panel.t(), {share(scales), share(bias)}, part);
    }
  }
}

// `y` has rows that one stride walks.
void multiply(const Check& check, Method method, const Tensor& x, const Tensor& weight, QType type,
              const OptionalTensor& scales, const OptionalTensor& bias, const Tensor& y) {
  if (check.fake() || y.numel() == 0) return;
  const TensorOperand rows = as_rows(x, /*any_step=*/check.on_cpu());
  const PackedRows w(check, weight, type);
  const PackedLinearParams p = {row_count(x),     w.packed,       rows.operand,
                                describe(scales), describe(bias), as_rows(y, /*any_step=*/true).operand};
  if (check.on_cpu()) {
    return launch_on_cpu(method, p, rows, w.described, scales, bias, y);
  }
  const bool needs_tiles = method == Method::backward || (p.rows > gpu::kGemvMostRows && !suits_fragments(p));
  if (x.size(-1) > 0 && (use_aten(needs_tiles) || (needs_tiles && !has_own_tiles(type))))
    return multiply_by_panels(check, method, rows.tensor, weight, type, scales, bias, y);
  launch_on_gpu(method, p, rows, w.described, scales, bias, y);
}

Tensor gguf_linear(const Tensor& x, const Tensor& blocks, std::string_view qtype, const OptionalTensor& bias,
                   bool int8_activations) {
  const Check check("gguf_linear", "x", x);
  check.float32_or_half("x", x.scalar_type());
  check.has_last_dim("x", x);
  const QType type = parse_qtype(check, "qtype", qtype);
  const SymInt depth = check_blocks(check, "blocks", blocks, type, qtype);
  check.rank("blocks", blocks, 2, "[out, bytes per row]");
  check.that(depth.sym_eq(x.sym_size(-1)), "blocks", "must have rows of x's ", x.sym_size(-1), " values, got shape ",
             blocks.sym_sizes(), ", which is ", depth, " in ", qtype);
  check.floating("bias", bias, {blocks.sym_size(0)});
  const Tensor y = allocate(x, with_last(x, blocks.sym_size(0)));
  packed_linear_into(check, x, blocks, type, std::nullopt, bias, int8_activations, y);
  return y;
}

Tensor linear_int8w(const Tensor& x, const Tensor& weight, const Tensor& scales, const OptionalTensor& bias,
                    bool int8_activations) {
  const Check check("linear_int8w", "x", x);
  check.float32_or_half("x", x.scalar_type());
  check.has_last_dim("x", x);
  check_int8(check, weight, scales);
  check.shape("weight", weight, {weight.sym_size(0), x.sym_size(-1)});
  check.floating("bias", bias, {weight.sym_size(0)});
  const Tensor y = allocate(x, with_last(x, weight.sym_size(0)));
  packed_linear_into(check, x, weight, kInt8, scales, bias, int8_activations, y);
  return y;
}

Tensor matmul_int8w(const Tensor& weight, const Tensor& scales, const Tensor& x) {
  const Check check("matmul_int8w", "x", x);
  check.float32_or_half("x", x.scalar_type());
  check.rank("x", x, 2, "[in, B]");
  check_int8(check, weight, scales);
  check.shape("x", x, {weight.sym_size(1), x.sym_size(1)});
  const Tensor y = allocate(x, {weight.sym_size(0), x.sym_size(1)});
  if (!check.fake()) multiply(check, Method::exact, x.t(), weight, kInt8, scales, std::nullopt, y.t());
  return y;
}

Tensor packed_backward(const Tensor& grad, const Tensor& weight, const OptionalTensor& scales, std::string_view qtype) {
  const Check check("_packed_backward", "grad", grad);
  check.float32_or_half("grad", grad.scalar_type());
  check.has_last_dim("grad", grad);
  const QType type = qtype == "int8" ? kInt8 : parse_qtype(check, "qtype", qtype);
  check.that(given(scales) == (type == kInt8), "scales", "must be given for int8 alone, got qtype '", qtype, "'");
  if (type == kInt8) check_int8(check, weight, *scales);
  const SymInt width = type == kInt8 ? weight.sym_size(1) : check_blocks(check, "weight", weight, type, qtype);
  check.shape("weight", weight, {grad.sym_size(-1), weight.sym_size(-1)});
  const Tensor grad_x = allocate(grad, with_last(grad, width));
  multiply(check, Method::backward, grad, weight, type, scales, std::nullopt, grad_x);
  return grad_x;
}

Tensor expand(const Check& check, const Tensor& blocks, std::string_view qtype, const OptionalTensor& indices,
              std::optional<at::ScalarType> dtype) {
  const QType type = parse_qtype(check, "qtype", qtype);
  const SymInt width = check_blocks(check, "blocks", blocks, type, qtype);
  check.float32_or_half("dtype", dtype.value_or(at::kFloat));
  Shape shape = leading_shape(blocks);
  if (indices) {
    check.rank("blocks", blocks, 2, "[entries, bytes per row]");
    check.indices("indices", *indices);
    shape.assign(indices->sym_sizes().begin(), indices->sym_sizes().end());
  }
  shape.push_back(width);
  const Tensor out = allocate(blocks, shape, dtype.value_or(at::kFloat));
  if (check.fake()) return out;

  const Tensor dense = indices ? indices->contiguous() : Tensor();
  if (indices) check.row_indices("indices", dense, blocks.size(0));
  if (out.numel() == 0) return out;
  const PackedRows rows(check, blocks, type);
  const DequantizeParams p = {row_count(out), rows.packed, as_rows(out).operand, indices ? dtype_of(dense) : kAbsent};
  if (check.on_cpu()) {
    cpu::launch(cpu::dequantize, p, rows.described, dense, out);
  } else {
    gpu::launch<gpu::Dequantize>(gpu::flat_blocks(p.count, p.blocks.columns), p, rows.described, dense, out);
  }
  return out;
}

Tensor gguf_dequantize(const Tensor& blocks, std::string_view qtype, std::optional<at::ScalarType> dtype) {
  return expand({"gguf_dequantize", "blocks", blocks, Check::NoActivations{}}, blocks, qtype, std::nullopt, dtype);
}

Tensor gguf_embedding(const Tensor& blocks, std::string_view qtype, const Tensor& indices,
                      std::optional<at::ScalarType> dtype) {
  return expand({"gguf_embedding", "blocks", blocks, Check::NoActivations{}}, blocks, qtype, indices, dtype);
}

Tensor gguf_quantize(const Tensor& weight, std::string_view qtype) {
  const Check check("gguf_quantize", "weight", weight);
  check.float32_or_half("weight", weight.scalar_type());
  check.has_last_dim("weight", weight);
  const QType type = parse_qtype(check, "qtype", qtype, kLastTuned);
  check.that((weight.sym_size(-1) % block_values(type)).sym_eq(0), "weight", "must have rows of whole ", qtype,
             " blocks, ", block_values(type), " values each, got shape ", weight.sym_sizes());
  const Tensor blocks =
      allocate(weight, with_last(weight, weight.sym_size(-1) / block_values(type) * block_bytes(type)), at::kByte);
  if (check.fake()) return blocks;

  const TensorOperand rows = as_rows(weight);
  const QuantizeParams p = {rows.operand, PackedRows(check, blocks, type).packed};
  if (check.on_cpu()) {
    cpu::launch(cpu::quantize_blocks, p, rows, blocks);
  } else {
    gpu::launch<gpu::QuantizeBlocks>(ceil_div(gpu::QuantizeBlocks::groups(p), gpu::QuantizeBlocks::kThreads), p, rows,
                                     blocks);
  }
  return blocks;
}

std::tuple<Tensor, Tensor> quantize_int8(const Tensor& weight) {
  const Check check("quantize_int8", "weight", weight);
  check.float32_or_half("weight", weight.scalar_type());
  check.that(weight.dim() >= 2, "weight", "must be [out, ...], got shape ", weight.sym_sizes());
  const Tensor codes = allocate(weight, weight.sym_sizes(), at::kChar),
               scales = allocate(weight, {weight.sym_size(0)}, at::kFloat);
  if (check.fake()) return {codes, scales};

  const TensorOperand rows = as_rows(weight.flatten(1));
  const i64 width = rows.tensor.size(1);
  const QuantizeParams p = {rows.operand, {weight.size(0), width, width, kInt8, width % 8 == 0 ? 8 : 1}};
  if (check.on_cpu()) {
    cpu::launch(cpu::quantize_int8, p, rows, codes, scales);
  } else {
    gpu::launch<gpu::QuantizeInt8>(gpu::row_blocks(weight.size(0), width), p, rows, codes, scales);
  }
  return {codes, scales};
}

}  // namespace

QType parse_qtype(const Check& check, const char* name, std::string_view qtype, QType last) {
  for (int type = 0; type <= last; ++type) {
    if (qtype == kTypeNames[type]) return QType(type);
  }
  std::string names;
  for (int type = 0; type < last; ++type) names.append(kTypeNames[type]).append(type + 1 < last ? ", " : " or ");
  check.fail(name, "must be ", names.c_str(), kTypeNames[last], ", got '", qtype, "'");
}

SymInt check_blocks(const Check& check, const char* name, const Tensor& blocks, QType type, std::string_view qtype) {
  check.dtype(name, blocks, at::kByte);
  check.has_last_dim(name, blocks);
  const SymInt bytes = blocks.sym_size(-1);
  check.that((bytes % block_bytes(type)).sym_eq(0), name, "must have rows of whole ", qtype, " blocks, ",
             block_bytes(type), " bytes each, got shape ", blocks.sym_sizes());
  return bytes / block_bytes(type) * block_values(type);
}

PackedRows::PackedRows(const Check& check, const Tensor& t, QType type) : described(as_rows(t)) {
  const bool odd = !check.on_cpu() && type != kInt8 && block_bytes(type) % 2 == 0 &&
                   (misalignment(described.tensor) | described.operand.stride[0]) % 2;
  if (odd) described = as_rows(t.clone(at::MemoryFormat::Contiguous));
  const i64 bytes = t.size(-1), stride = described.operand.stride[0];
  packed = {row_count(t), type == kInt8 ? bytes : bytes / block_bytes(type) * block_values(type), stride, type,
            1 << std::countr_zero(u64(misalignment(described.tensor) | stride | 16))};
}

void packed_linear_into(const Check& check, const Tensor& x, const Tensor& weight, QType type,
                        const OptionalTensor& scales, const OptionalTensor& bias, bool int8_activations,
                        const Tensor& y) {
  multiply(check, int8_activations ? Method::integer : Method::exact, x, weight, type, scales, bias, y);
}

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "quantize_int8(Tensor weight) -> (Tensor, Tensor)", quantize_int8);
  define(
      m,
      "linear_int8w(Tensor x, Tensor weight, Tensor scales, Tensor? bias=None, bool int8_activations=False) -> Tensor",
      linear_int8w);
  define(m, "matmul_int8w(Tensor weight, Tensor scales, Tensor x) -> Tensor", matmul_int8w);
  define(m, "gguf_quantize(Tensor weight, str qtype) -> Tensor", gguf_quantize);
  define(m, "gguf_dequantize(Tensor blocks, str qtype, ScalarType? dtype=None) -> Tensor", gguf_dequantize);
  define(m, "gguf_embedding(Tensor blocks, str qtype, Tensor indices, ScalarType? dtype=None) -> Tensor",
         gguf_embedding);
  define(m, "gguf_linear(Tensor x, Tensor blocks, str qtype, Tensor? bias=None, bool int8_activations=False) -> Tensor",
         gguf_linear);
  define(m, "_packed_backward(Tensor grad, Tensor weight, Tensor? scales, str qtype) -> Tensor", packed_backward);
}

}  // namespace bt
