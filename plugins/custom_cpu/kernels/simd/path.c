#include "kernels/simd/internal.h"

#define QUOTE(text) #text
#define NAME_OF(path) QUOTE(path)

const simd_path SIMD(path) = {
    .name = NAME_OF(SIMD_PATH),
    .copy = SIMD(copy),
    .conversions = SIMD(conversions),
    .maps = SIMD(maps),
    .moves = SIMD(moves),
    .selects = SIMD(selects),
    .folds = SIMD(folds),
    .scans = SIMD(scans),
    .norms = SIMD(norms),
    .attentions = SIMD(attentions),
    .products = SIMD(products),
    .pack = SIMD(pack),
    .unfold = SIMD(unfold),
    .windows = SIMD(windows),
    .integers = &SIMD(integers),
    .quantising = &SIMD(quantising),
    .panel_bytes = PANEL_BYTES,
};
