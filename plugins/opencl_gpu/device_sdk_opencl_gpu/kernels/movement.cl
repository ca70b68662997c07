/* Kernels that move elements without reading their values. One program serves every dtype of a
 * size. */

KERNEL copy(OPERAND(out), OPERAND(x), constant Space *space) {
  FOR_RUNS(number, space->runs) {
    Run run = find_run(space, number);
    STORE(out, run, s0, LOAD(x, run, s1));
  }
}

KERNEL where(OPERAND(out), OPERAND(condition), OPERAND(a), OPERAND(b), constant Space *space) {
  FOR_RUNS(number, space->runs) {
    Run run = find_run(space, number);
    mask_v holds = -CONVERT(MASK, LOAD_BITS(uchar, condition, run, s1));
    STORE(out, run, s0, select(LOAD(b, run, s3), LOAD(a, run, s2), holds));
  }
}

typedef struct {
  Space batch;     /* out, x */
  index_t rows;    /* the axis along which x is dense */
  index_t columns; /* the axis along which out is dense */
  index_t out_row_stride;
  index_t x_column_stride;
} TransposePlan;

/* A copy through a tile of local memory, so that both the reads and the writes coalesce. */
KERNEL transpose(OPERAND(out), OPERAND(x), constant TransposePlan *plan) {
  local STORED tile[TILE][TILE + 1]; /* the extra column spreads a column over the banks */
  index_t across = (plan->columns + TILE - 1) / TILE, down = (plan->rows + TILE - 1) / TILE;
  index_t number = get_group_id(0);
  index_t left = number % across * TILE, top = number / across % down * TILE;
  index4 at = find_run(&plan->batch, number / across / down).at;
  index_t rows = plan->rows - top, columns = plan->columns - left;
  index_t out_stride = plan->out_row_stride, x_stride = plan->x_column_stride;

  global const STORED *from = ELEMENTS(STORED, x) + at.s1 + left * x_stride + top;
  for (uint i = get_local_id(0); i < TILE * TILE; i += GROUP) {
    int row = i % TILE, column = i / TILE;
    if (row < rows && column < columns) tile[row][column] = from[column * x_stride + row];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  global STORED *to = ELEMENTS(STORED, out) + at.s0 + top * out_stride + left;
  for (uint i = get_local_id(0); i < TILE * TILE; i += GROUP) {
    int row = i / TILE, column = i % TILE;
    if (row < rows && column < columns) to[row * out_stride + column] = tile[row][column];
  }
}
