#include "kernels/simd/internal.h"

const simd_path SIMD(path) = {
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
    .gather_windows = SIMD(gather_windows),
    .windows = SIMD(windows),
    .integers = &SIMD(integers),
    .quantizing = &SIMD(quantizing),
    .panel_bytes = PANEL_BYTES,
};
