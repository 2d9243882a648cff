#pragma once
#include "host/gpu_launch.h"

namespace bt::gpu {

void launch_on_metal(const Launch& launch);

}  // namespace bt::gpu
