/* A SIMULATED driver, shaped like a vendor's SDK. Replace this folder with the real one.
 *
 * The chip has its own memory, which the host cannot dereference. It runs no single op: only whole
 * programs, whose shapes are fixed. Every call is synchronous, and calls must not overlap. */
#pragma once

#include <stdint.h>

#define IPU_DRIVER_VERSION "1.0 (simulated)"
#define IPU_ALIGNMENT 64 /* of allocations */

typedef enum { IPU_SUCCESS, IPU_NO_MEMORY, IPU_NO_RESOURCES, IPU_BAD_IMAGE } ipu_result;
typedef struct ipu_chip ipu_chip;
typedef struct ipu_program ipu_program;
typedef uint64_t ipu_address;

const char *ipu_describe(ipu_result result);

ipu_result ipu_attach(uint64_t memory_bytes, ipu_chip **chip);
void ipu_detach(ipu_chip *chip);

ipu_result ipu_alloc(ipu_chip *chip, uint64_t bytes, ipu_address *address);
void ipu_free(ipu_chip *chip, ipu_address address);
void ipu_write(ipu_chip *chip, ipu_address dst, const void *src, uint64_t bytes);
void ipu_read(ipu_chip *chip, void *dst, ipu_address src, uint64_t bytes);

/* Allocates a copy of a float32 matrix [k, n], in the layout that IPU_MATMUL_PACKED reads. */
ipu_result ipu_pack(ipu_chip *chip, ipu_address matrix, const int64_t shape[2],
                    const int64_t steps[2], ipu_address *packed);

/* ---- The instruction set. All but IPU_COPY compute in float32. ----------------------------- */

typedef enum {
  IPU_COPY,
  /* out = f(a), or f(a, b) */
  IPU_NEGATE,
  IPU_EXP,
  IPU_SQRT,
  IPU_TANH,
  IPU_ERF,
  IPU_ADD,
  IPU_SUBTRACT,
  IPU_MULTIPLY,
  IPU_DIVIDE,
  IPU_POW,
  IPU_MAXIMUM,
  /* Reduce a along the axes on which out's step is 0. */
  IPU_SUM,
  IPU_MAX,
  /* out[..., m, n] = a[..., m, depth] times b[..., depth, n] */
  IPU_MATMUL,
  IPU_MATMUL_PACKED, /* of rank 2, with a b from ipu_pack */
  IPU_OPCODE_COUNT,
} ipu_opcode;

#define IPU_RANK 8

/* A program holds no address. It names slots, which are bound each time that it runs. */
typedef struct {
  uint64_t slot;
  int64_t offset, steps[IPU_RANK]; /* in bytes */
} ipu_operand;

typedef struct {
  uint32_t opcode, rank;
  int64_t element_bytes, depth;
  int64_t shape[IPU_RANK]; /* a's for a reduction, else out's */
  ipu_operand out, a, b;   /* an instruction with one input repeats it as b */
} ipu_instruction;

/* A program's binary: plain bytes, which mean the same in every process. */
#define IPU_IMAGE_FORMAT 1
typedef struct {
  uint32_t format, instruction_count;
  uint64_t slot_count, scratch_bytes;
  ipu_instruction instructions[];
} ipu_image;

typedef struct {
  ipu_address address; /* or 0: the slot then holds `immediate` */
  _Alignas(8) unsigned char immediate[16];
} ipu_binding;

/* Checks an image, and copies it to the chip. */
ipu_result ipu_load(ipu_chip *chip, const ipu_image *image, uint64_t bytes, ipu_program **program);
void ipu_unload(ipu_chip *chip, ipu_program *program);
/* `bindings` has an entry for each slot. */
void ipu_run(ipu_chip *chip, const ipu_program *program, const ipu_binding *bindings);
