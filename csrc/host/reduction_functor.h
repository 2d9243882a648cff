// Included by every *_lines.h: gives BT_LINES its meaning for the back end being compiled.
#pragma once
#if defined(BT_ISA)
#include "cpu/reduction.h"
#else
#include "gpu/reduction.h"
#endif
