/* Completes an instruction set's kernels from its `supported`, `load_halves` and `sum_tile`. */
#include "attention.h"
#include "draw.h"
#include "product.h"
#include "rows.h"

const Kernels KERNELS = {NAME, supported, pack, widen, narrow, norm, quantize, multiply, attend, draw};
