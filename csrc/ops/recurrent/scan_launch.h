// Runs the recurrences of scan.h, on checked tensors that have its shapes or broadcast to them.
#pragma once
#include "host/check.h"
#include "ops/recurrent/scan.h"

namespace bt {

struct ScanCall {
  ScanKind kind;
  Tensor x, dt, rates, b, c;
  OptionalTensor skip = {}, initial = {}, numbers = {}, offsets = {};
  double scale = 1;
};

// A GPU holds states of up to this size.
inline constexpr i64 kMaxScanSizeOnGpu = 256;

void run_scan(const Check& check, const ScanCall& call, const Tensor& y, const Tensor& state);

// In the arithmetic type, and with the shapes of the call's tensors. That of an absent initial state is undefined.
struct ScanCallGradients {
  Tensor x, dt, rates, b, c, initial;
};

ScanCallGradients run_scan_backward(const Check& check, const ScanCall& call, const Tensor& grad,
                                    const OptionalTensor& grad_state);

}  // namespace bt
