// Included by every *_pointwise.h: gives BT_POINTWISE and its kin their meaning for the back end being compiled.
#pragma once
#if defined(BT_ISA)
#include "cpu/pointwise.h"
#else
#include "gpu/pointwise.h"
#include "gpu/pointwise_mixed.h"
#endif
