/* Completes an instruction set from its `supported`, `load_halves`, `sum_tile`, `dot` and `levels`. */
#include "attention.h"
#include "blocks.h"
#include "draw.h"
#include "product.h"
#include "rows.h"
/* It builds on those. */
#include "context.h"

const Kernels KERNELS = {
    .name = NAME,
    .supported = supported,
    .pack = pack,
    .narrow = narrow,
    .norm = norm,
    .quantize = quantize,
    .quantize_groups = quantize_groups,
    .multiply = multiply,
    .attend = attend,
    .draw = draw,
    .scale = scale_row,
    .widen = widen,
    .remember = remember,
    .recall = recall,
};
