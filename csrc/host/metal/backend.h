#pragma once
#include "host/gpu_launch.h"

namespace bt::gpu {

extern const Backend kMetal;

}  // namespace bt::gpu
