/* Completes the kernels from `supported`, `load_halves`, `load_bytes`, `sum_tile`, `dot`, `levels`. */
#include "attention.h"
#include "blocks.h"
#include "draw.h"
#include "product.h"
#include "rows.h"
#include "states.h"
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
    .convolve = convolve,
    .delta = delta,
    .gate = gate_row,
    .score_rows = score_rows,
    .draw = draw,
    .scale = scale_row,
    .add = add_row,
    .widen = widen,
    .remember = remember,
    .recall = recall,
};
