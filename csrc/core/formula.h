// Included by every *_pointwise.h: gives BT_POINTWISE its meaning for the back end being compiled.
#pragma once
#if defined(BT_ISA)
#include "cpu/pointwise.h"
#else
#include "gpu/pointwise.h"
#endif
