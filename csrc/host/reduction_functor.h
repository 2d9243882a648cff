// Included by every *_reduction.h: gives BT_REDUCTION its meaning for the back end being compiled.
#pragma once
#if defined(BT_ISA)
#include "cpu/reduction.h"
#else
#include "gpu/reduction.h"
#endif
