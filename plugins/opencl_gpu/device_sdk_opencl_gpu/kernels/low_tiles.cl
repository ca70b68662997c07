/* Makes a second tile_gpu.cl into `low_matmul`, for products that high tiles would not fill. Both
 * kernels are in one program, so that no number of rows needs a build of its own. */

#undef ROWS
#define ROWS LOW_ROWS
#define matmul low_matmul
