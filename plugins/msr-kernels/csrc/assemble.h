/* Completes an instruction set's kernels from its `supported`, `load_halves`, `sum_tile` and `dot`. */
#include "attention.h"
#include "blocks.h"
#include "draw.h"
#include "product.h"
#include "rows.h"

const Kernels KERNELS = {NAME,     supported,       pack,     narrow, norm,
                         quantize, quantize_groups, multiply, attend, draw};
