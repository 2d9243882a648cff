// Ops that only move elements, of any real dtype. ATen's copies do the moving, or between dense CPU tensors memcpy.
#include <ATen/ops/cat.h>

#include <algorithm>
#include <cstring>

#include "cpu/threads.h"
#include "host/layout.h"
#include "host/library.h"

namespace bt {
namespace {

// Floats may be mixed as everywhere. Anything else must be of one dtype.
Check check_of(const char* op, const char* name, const Tensor& main) {
  const Check check = main.defined() && main.is_floating_point() ? Check(op, name, main)
                                                                 : Check(op, name, main, Check::NoActivations{});
  check.real_dtype(name, main.scalar_type());
  return check;
}

void check_dtype_with(const Check& check, const char* name, const Tensor& t, const Tensor& main) {
  if (main.is_floating_point()) {
    check.floating(name, t);
  } else {
    check.dtype(name, t, main.scalar_type());
  }
}

// Copies the parts into `whole`, along `dim`, or back, if all are contiguous CPU tensors of one dtype. The threads
// start once, and not for each part.
bool copy_dense(const Check& check, const Tensor& whole, at::TensorList parts, i64 dim, bool into_whole) {
  const auto is_plain = [&](const Tensor& t) { return t.is_contiguous() && t.scalar_type() == whole.scalar_type(); };
  if (!check.on_cpu() || !is_plain(whole) || !std::ranges::all_of(parts, is_plain)) return false;
  const i64 bytes = whole.nbytes(), row = bytes / c10::multiply_integers(whole.sizes().slice(0, dim));
  const i64 slice = row / whole.size(dim);
  constexpr i64 kCacheLine = 64;
  if (row / i64(parts.size()) < 4 * kCacheLine && row < bytes) return false;
  struct Part {
    char* data;
    i64 width;
  };
  const auto address = [](const Tensor& t, bool written) {
    return static_cast<char*>(written ? t.mutable_data_ptr() : const_cast<void*>(t.const_data_ptr()));
  };
  c10::SmallVector<Part, 8> runs;
  for (const Tensor& t : parts) runs.push_back({address(t, !into_whole), t.size(dim) * slice});
  char* const joined = address(whole, into_whole);
  cpu::parallel_for(ceil_div(bytes, kCacheLine), kCacheLine / 8, [&](i64 first, i64 last) {
    const i64 begin = first * kCacheLine, end = min(last * kCacheLine, bytes);
    for (i64 r = begin / row, at = r * row; at < end; ++r) {
      for (const Part& part : runs) {
        const i64 from = max(at, begin), count = min(at + part.width, end) - from;
        if (count > 0) {
          char* const own = part.data + r * part.width + (from - at);
          if (into_whole) {
            std::memcpy(joined + from, own, count);
          } else {
            std::memcpy(own, joined + from, count);
          }
        }
        at += part.width;
      }
    }
  });
  return true;
}

Tensor concat(const char* op, at::TensorList parts, i64 dim) {
  TORCH_CHECK(!parts.empty(), "brotensor::", op, ": parts must hold a tensor, got none");
  const Tensor& first = parts[0];
  const Check check = check_of(op, "parts", first);
  check.that(first.dim() > max<i64>(dim, 0), "parts", "must have a dimension ", dim, ", got shape ", first.sym_sizes());
  dim = dim < 0 ? first.dim() + dim : dim;
  Shape shape(first.sym_sizes().begin(), first.sym_sizes().end());
  SymInt length = 0;
  for (const Tensor& part : parts) {
    check_dtype_with(check, "parts", part, first);
    if (part.dim() == first.dim()) shape[dim] = part.sym_size(dim);
    check.shape("parts", part, shape);
    length += shape[dim];
  }
  shape[dim] = length;
  Tensor out = allocate_following(first, shape, first.scalar_type(), {&first});
  if (!check.fake() && out.numel() > 0 && !copy_dense(check, out, parts, dim, true)) at::cat_out(out, parts, dim);
  return out;
}

Tensor concat_rows(at::TensorList parts) { return concat("concat_rows", parts, 0); }
Tensor concat_batched_rows(at::TensorList parts) { return concat("concat_batched_rows", parts, -1); }
Tensor concat_nchw_channels(at::TensorList parts) { return concat("concat_nchw_channels", parts, 1); }

std::vector<Tensor> split_rows(const Tensor& x, c10::SymIntArrayRef sizes) {
  const Check check = check_of("split_rows", "x", x);
  check.has_last_dim("x", x);
  SymInt rest = x.sym_size(0);
  bool fits = true;
  for (const SymInt& size : sizes) {
    fits = fits && holds(size.sym_ge(0)) && holds(size.sym_le(rest));
    if (fits) rest = rest - size;
  }
  check.that(fits && holds(rest.sym_eq(0)), "sizes", "must be counts that add up to the ", x.sym_size(0), " rows, got ",
             sizes);
  std::vector<Tensor> parts;
  Shape shape(x.sym_sizes().begin(), x.sym_sizes().end());
  for (const SymInt& size : sizes) {
    shape[0] = size;
    parts.push_back(allocate_following(x, shape, x.scalar_type(), {&x}));
  }
  if (check.fake() || x.numel() == 0 || copy_dense(check, x, parts, 0, false)) return parts;
  i64 start = 0;
  for (const Tensor& part : parts) {
    part.copy_(x.narrow(0, start, part.size(0)));
    start += part.size(0);
  }
  return parts;
}

struct Side {
  const char *name, *offset_name, *pitch_name;
  const Tensor& tensor;
  SymInt offset, pitch;
};

// Rows of flat elements, as a view of a contiguous tensor.
Tensor window(const Check& check, const Side& side, const Tensor& dense, i64 width, i64 height) {
  const i64 offset = side.offset.expect_int(), pitch = height > 1 ? side.pitch.expect_int() : 0, size = dense.numel();
  if (height == 0 || width == 0) width = height = 0;
  check.that(width <= size - offset && (pitch == 0 || height - 1 <= (size - offset - width) / pitch), side.offset_name,
             "must leave room in the ", size, " elements of ", side.name, " for ", height, " by ", width, ", got ",
             offset);
  return dense.as_strided({height, width}, {pitch, 1}, dense.storage_offset() + offset);
}

void copy(const char* op, const Side& src, const Side& dst, const char* width_name, const SymInt& width,
          const SymInt& height) {
  const Check check = check_of(op, "dst", dst.tensor);
  check_dtype_with(check, "src", src.tensor, dst.tensor);
  for (const auto& [name, value] : {std::pair{width_name, &width},
                                    {"height", &height},
                                    {src.offset_name, &src.offset},
                                    {src.pitch_name, &src.pitch},
                                    {dst.offset_name, &dst.offset},
                                    {dst.pitch_name, &dst.pitch}}) {
    check.that(value->sym_ge(0), name, "must not be negative, got ", *value);
  }
  check.that(height.sym_le(1) | dst.pitch.sym_ge(width), "dst_pitch", "must be at least the width, which is ", width,
             ", got ", dst.pitch);
  check.writable("dst", dst.tensor);
  if (check.fake()) return;
  const Tensor dense = dst.tensor.contiguous();
  const Tensor from = window(check, src, src.tensor.contiguous(), width.expect_int(), height.expect_int());
  const Tensor to = window(check, dst, dense, width.expect_int(), height.expect_int());
  check.no_overlap("dst", to, "src", from);
  to.copy_(from);
  if (!dense.is_same(dst.tensor)) dst.tensor.copy_(dense);
}

void copy_d2d(const Tensor& src, SymInt src_offset, const Tensor& dst, SymInt dst_offset, SymInt count) {
  copy("copy_d2d", {"src", "src_offset", "", src, src_offset, 0}, {"dst", "dst_offset", "", dst, dst_offset, 0},
       "count", count, 1);
}

void copy_d2d_strided(const Tensor& src, SymInt src_offset, SymInt src_pitch, const Tensor& dst, SymInt dst_offset,
                      SymInt dst_pitch, SymInt width, SymInt height) {
  copy("copy_d2d_strided", {"src", "src_offset", "src_pitch", src, src_offset, src_pitch},
       {"dst", "dst_offset", "dst_pitch", dst, dst_offset, dst_pitch}, "width", width, height);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(brotensor, m) {
  define(m, "concat_rows(Tensor[] parts) -> Tensor", concat_rows);
  define(m, "concat_batched_rows(Tensor[] parts) -> Tensor", concat_batched_rows);
  define(m, "concat_nchw_channels(Tensor[] parts) -> Tensor", concat_nchw_channels);
  define(m, "split_rows(Tensor x, SymInt[] sizes) -> Tensor[]", split_rows);
  define(m, "copy_d2d(Tensor src, SymInt src_offset, Tensor(a!) dst, SymInt dst_offset, SymInt count) -> ()", copy_d2d);
  define(m,
         "copy_d2d_strided(Tensor src, SymInt src_offset, SymInt src_pitch, Tensor(a!) dst, SymInt dst_offset, SymInt "
         "dst_pitch, SymInt width, SymInt height) -> ()",
         copy_d2d_strided);
}

}  // namespace bt
