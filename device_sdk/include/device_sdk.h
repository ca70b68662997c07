/* SPDX-License-Identifier: Apache-2.0
 *
 * The device-sdk plugin ABI. Valid as C11 and as C++17.
 *
 * A plugin is a shared library that exports dsdk_plugin_entry and imports nothing from the host.
 * It fills in dsdk_core_table; the rest are optional extension tables.
 *
 * Structs   A struct that may grow starts with `size`, its sizeof where it was compiled. Fields
 *           are only appended, and leave no padding. A field past `size` reads as zero and is never
 *           written. So copy the other side's struct with dsdk_read_struct, not by assignment.
 *           Write zero to `reserved` and to flag bits that have no name, and ignore both.
 * Versions  All that is added, ops included, raises the minor version. The host gives a plugin no
 *           dtype, attribute type, kind or flag that is newer than the plugin's abi_minor. Still,
 *           decline a value that you do not know: it may arrive once you rebuild. An older host
 *           ignores what it does not know; if you depend on it, check dsdk_host.abi_minor.
 * Pointers  An argument is valid for the duration of the call, unless its declaration says more.
 *           Tables, and all that they point to, stay valid until destroy_plugin; the core table
 *           for ever. Strings are UTF-8 and end in NUL. The library is never unloaded.
 * Failure   A fallible call returns a status and explains any other than DSDK_OK in `sink`.
 *           A call that fails has created nothing and queued nothing.
 * State     Each call is given its context. Nothing depends on the calling thread or on a
 *           "current device", and a process may create a plugin more than once.
 */
#ifndef DSDK_DEVICE_SDK_H
#define DSDK_DEVICE_SDK_H

#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#if UINTPTR_MAX != UINT64_MAX
#error "the device-sdk ABI is for processes with 64-bit pointers"
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* The host loads a plugin of its own major version, and of any minor version. */
#define DSDK_ABI_MAJOR 1
#define DSDK_ABI_MINOR 1

/* ---- Statuses ------------------------------------------------------------------------------ */

/* A status that the receiver does not know counts as DSDK_FAILED. */
typedef int32_t dsdk_status;
#define DSDK_OK 0
#define DSDK_FAILED 1           /* a failure that no other status describes */
#define DSDK_UNSUPPORTED 2      /* a valid request that this device cannot serve */
#define DSDK_INVALID_ARGUMENT 3 /* a request, or an option's value, that is wrong */
#define DSDK_OUT_OF_MEMORY 4    /* the host releases its cache and tries again */
#define DSDK_DEVICE_LOST 5      /* final: from now on waits return it at once, and frees succeed */
#define DSDK_TIMEOUT 6          /* from waits only: the work goes on; needs no text */
#define DSDK_INDEX_ERROR 7      /* an index operand holds a value that is out of range */
#define DSDK_UNAVAILABLE 8      /* no hardware or no driver; say how to get it */
#define DSDK_CANCELLED 9        /* the user interrupted the call */

/* Where a call explains its failure; see dsdk_fail. The caller owns it, and it is never NULL. */
typedef struct dsdk_sink {
  uint32_t size;
  uint32_t capacity; /* bytes at `text`, the NUL included; at least 1 */
  char *text;
  /* On entry, the host's id for this call. Keep it with queued work: a wait that reports the
   * failure of such work stores its id here, and the host then names the op. */
  uint64_t correlation_id;
} dsdk_sink;

/* ---- Objects that the plugin owns ---------------------------------------------------------- */

/* The plugin may define these structs. The host only passes the pointers back, NULL included. */
typedef struct dsdk_plugin dsdk_plugin;
typedef struct dsdk_device dsdk_device;
typedef struct dsdk_stream dsdk_stream;
typedef struct dsdk_event dsdk_event;
typedef struct dsdk_executable dsdk_executable;
typedef struct dsdk_communicator dsdk_communicator;

/* One allocation: any 64 bits, zero included. The host never dereferences a handle or does
 * arithmetic on it; a place in device memory is a handle and a byte offset. */
typedef uint64_t dsdk_memory;

/* ---- Host services and configuration ------------------------------------------------------- */

#define DSDK_LOG_DEBUG 0
#define DSDK_LOG_INFO 1
#define DSDK_LOG_WARNING 2

/* Valid until destroy_plugin returns. Any thread may call these, inside or outside an ABI call. */
typedef struct dsdk_host {
  uint32_t size;
  uint16_t abi_major;
  uint16_t abi_minor;
  void *context; /* the first argument of each service */
  void (*log)(void *context, int32_t level, const char *message);
  /* Host memory, or NULL. `alignment` is a power of two. The host counts what is outstanding,
   * which lets the conformance suite find leaks. */
  void *(*allocate)(void *context, uint64_t bytes, uint64_t alignment);
  void (*deallocate)(void *context, void *pointer);
  /* Reports the loss of an open device that was noticed outside any call, as by a watchdog. */
  void (*report_device_lost)(void *context, uint32_t device_index, const char *message);
} dsdk_host;

/* An option that the plugin understands. The host refuses every key that is not declared. */
typedef struct dsdk_option_spec {
  uint32_t size;
  uint32_t per_device; /* 1 if open_device reads it, so that it may differ between devices */
  const char *key;     /* spelt as a plugin's name is, and declared once */
  const char *help;    /* one line, with the default */
} dsdk_option_spec;

typedef struct dsdk_option {
  uint32_t size;
  uint32_t reserved;
  const char *key;
  const char *value;
} dsdk_option;

/* The options that the user set, each key at most once; see dsdk_find_option.
 * Answer a value that makes no sense with DSDK_INVALID_ARGUMENT. */
typedef struct dsdk_config {
  uint32_t size;
  uint32_t option_count;
  const dsdk_option *const *options;
  const char *cache_dir; /* this plugin's own; it may not exist yet, and processes share it */
} dsdk_config;

/* ---- Devices ------------------------------------------------------------------------------- */

#define DSDK_DEVICE_ACCELERATOR 0 /* and any type that the host does not know */
#define DSDK_DEVICE_CPU 1
#define DSDK_DEVICE_GPU 2
#define DSDK_DEVICE_SIMULATED 3

#define DSDK_DEVICE_NO_CACHING 1         /* the host must not keep freed memory for reuse */
#define DSDK_DEVICE_FLUSHES_SUBNORMALS 2 /* arithmetic may read and write subnormals as zero */
#define DSDK_DEVICE_NO_FLOAT64 4         /* it only stores float64; float32 is its default (1.1) */
/* Kernels and graphs, `copy` too, may pass int64 and uint64 through int32. An element is then
 * unspecified if it, an operand that it depends on or a partial result does not fit. The host
 * computes those itself. Uploads, downloads and copies of memory still keep every bit. (1.1) */
#define DSDK_DEVICE_NARROWS_INT64 8

typedef struct dsdk_device_info {
  uint32_t size;
  uint32_t type; /* DSDK_DEVICE_ACCELERATOR, ... */
  char name[128];
  char driver_version[128];
  uint8_t uuid[16];        /* the same in every process, and different for each device */
  uint64_t alignment;      /* of every allocation, in bytes: a power of two up to 2^24 */
  uint64_t max_allocation; /* in bytes; 0 for no limit */
  uint32_t flags;          /* DSDK_DEVICE_NO_CACHING | ... */
  /* Fraction bits of float32 operands that matrix products keep: 10 for TF32, 7 for bfloat16,
   * 0 or 23 for all. Conformance widens its bounds to match. */
  uint32_t matmul_fraction_bits;
  /* 32 if kernels index with int32: they then get no operand that holds or spans 2^31 elements
   * or more. Else 64, or 0, which means the same. */
  uint32_t index_bits;
  uint32_t reserved;
  /* The ops whose result is unspecified where it should be NaN, or is chosen by a NaN, with spaces
   * between them: "maximum relu argmax". An activation's name also stands for the layers that
   * apply it. The host restores those elements, unless it can prove that there are none. (1.1) */
  char drops_nan[512];
  char drops_infinity[512]; /* the same for infinities (1.1) */
} dsdk_device_info;

/* ---- The core table ------------------------------------------------------------------------ */

/* How the host may call a plugin and all its devices, through any table. The host enforces it,
 * and refuses a plugin whose threading it does not know. */
#define DSDK_THREADING_SERIALISED 0 /* any thread, one call at a time */
#define DSDK_THREADING_CONCURRENT 1 /* any threads at once, on one stream or executable too */
#define DSDK_THREADING_DEDICATED 2  /* one thread makes every call */

/* Every function but get_extension is mandatory. */
typedef struct dsdk_core_table {
  uint32_t size;
  uint16_t abi_major;  /* DSDK_ABI_MAJOR; this and `size` keep their place in every version */
  uint16_t abi_minor;  /* DSDK_ABI_MINOR */
  const char *name;    /* [a-z][a-z0-9_]*, at most 63 characters; devices are NAME:INDEX */
  const char *version; /* the plugin's own, in at most 255 bytes */
  uint32_t threading;
  uint32_t option_count; /* at most 1024 */
  const dsdk_option_spec *const *options;

  /* Finds the hardware: at most 1024 devices. With none, returns DSDK_UNAVAILABLE. */
  dsdk_status (*create_plugin)(const dsdk_host *host, const dsdk_config *config,
                               dsdk_plugin **plugin, uint32_t *device_count, dsdk_sink *sink);
  /* The last call. Every device is closed. */
  void (*destroy_plugin)(dsdk_plugin *plugin);

  /* Describes a device that need not be open. `info` is zeroed but for its size, which may be
   * smaller or larger than yours: write it with dsdk_write_struct. */
  dsdk_status (*describe_device)(dsdk_plugin *plugin, uint32_t index, dsdk_device_info *info,
                                 dsdk_sink *sink);
  /* `index` is below the device count. `config` has the plugin's options and the device's own. */
  dsdk_status (*open_device)(dsdk_plugin *plugin, uint32_t index, const dsdk_config *config,
                             dsdk_device **device, dsdk_sink *sink);
  /* The device's work has finished, and all that was created on it is destroyed. */
  void (*close_device)(dsdk_device *device);

  /* `bytes` is never 0. The contents are undefined. The host caches, so this may be slow.
   * More than can be had is DSDK_OUT_OF_MEMORY. */
  dsdk_status (*allocate)(dsdk_device *device, uint64_t bytes, dsdk_memory *memory,
                          dsdk_sink *sink);
  /* No queued work uses `memory`. */
  void (*deallocate)(dsdk_device *device, dsdk_memory memory);

  /* Copy `bytes` (never 0) between host memory and any byte range of an allocation.
   * With the stream extension the copy is queued on `stream`, and the host memory stays valid
   * until the stream has passed it. Without, `stream` is NULL and the copy is done on return. */
  dsdk_status (*upload)(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                        uint64_t dst_offset, const void *src, uint64_t bytes, dsdk_sink *sink);
  dsdk_status (*download)(dsdk_device *device, dsdk_stream *stream, void *dst, dsdk_memory src,
                          uint64_t src_offset, uint64_t bytes, dsdk_sink *sink);

  /* Optional. The table of that name and exactly that version, else NULL; the same each time.
   * A table grows within its version. Names that start with "dsdk." are the SDK's. */
  const void *(*get_extension)(dsdk_plugin *plugin, const char *name, uint32_t version);
} dsdk_core_table;

/* ---- Extension: more memory operations ----------------------------------------------------- */

#define DSDK_MEMORY_EXTENSION "dsdk.memory"
#define DSDK_MEMORY_VERSION 1

/* Each function is optional, and may also answer DSDK_UNSUPPORTED: the host then goes through
 * upload and download where it can. `stream` and `bytes` are as for upload. */
typedef struct dsdk_memory_table {
  uint32_t size;
  uint32_t reserved;

  /* Copies between two ranges of one device, which do not overlap. */
  dsdk_status (*copy)(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                      uint64_t dst_offset, dsdk_memory src, uint64_t src_offset, uint64_t bytes,
                      dsdk_sink *sink);
  /* Copies to `device` from another device of this plugin. `stream` belongs to `device`; the
   * host has waited for the work that wrote the source. */
  dsdk_status (*copy_peer)(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                           uint64_t dst_offset, dsdk_device *src_device, dsdk_memory src,
                           uint64_t src_offset, uint64_t bytes, dsdk_sink *sink);
  dsdk_status (*fill)(dsdk_device *device, dsdk_stream *stream, dsdk_memory dst,
                      uint64_t dst_offset, uint8_t value, uint64_t bytes, dsdk_sink *sink);

  /* Host memory that the device transfers quickly; the host stages its copies there.
   * Both or neither. Upload and download must still take ordinary memory. */
  dsdk_status (*allocate_pinned)(dsdk_device *device, uint64_t bytes, void **pointer,
                                 dsdk_sink *sink);
  void (*deallocate_pinned)(dsdk_device *device, void *pointer);

  /* The host address of an allocation's first byte: valid until deallocate, and coherent
   * whenever no queued work uses the allocation. */
  dsdk_status (*map)(dsdk_device *device, dsdk_memory memory, void **pointer, dsdk_sink *sink);
  /* Makes a handle for host memory, without a copy. `pointer` has the device's alignment. After
   * deallocate and by the end of close_device, the plugin calls `release(owner)` once, from any
   * thread. If this call fails it never does. */
  dsdk_status (*import_memory)(dsdk_device *device, void *pointer, uint64_t bytes,
                               void (*release)(void *owner), void *owner, dsdk_memory *memory,
                               dsdk_sink *sink);

  /* The device's capacity, and what is left of it, in bytes. */
  dsdk_status (*statistics)(dsdk_device *device, uint64_t *free_bytes, uint64_t *total_bytes,
                            dsdk_sink *sink);
} dsdk_memory_table;

/* ---- Extension: streams and events --------------------------------------------------------- */

#define DSDK_STREAM_EXTENSION "dsdk.stream"
#define DSDK_STREAM_VERSION 1

/* A stream runs its work in order, and makes progress without a wait. The host keeps each
 * allocation, executable and host buffer alive until the work that uses it has finished.
 *
 * The first failure of queued work sticks to its stream until wait_stream reports it. Work that
 * is queued behind it may or may not run.
 *
 * A wait returns DSDK_TIMEOUT if the work has not finished after about `timeout_ns`; with 0 it
 * is a query. After any other status but DSDK_CANCELLED that work no longer touches memory.
 * Every function but next_failure is mandatory. */
typedef struct dsdk_stream_table {
  uint32_t size;
  uint32_t reserved;

  dsdk_status (*create_stream)(dsdk_device *device, dsdk_stream **stream, dsdk_sink *sink);
  /* The stream's work has finished, or the device is lost. */
  void (*destroy_stream)(dsdk_device *device, dsdk_stream *stream);
  /* Waits for the work queued so far. Then reports the stream's failure, and clears it. */
  dsdk_status (*wait_stream)(dsdk_device *device, dsdk_stream *stream, uint64_t timeout_ns,
                             dsdk_sink *sink);

  /* Creates an event that completes when the work queued on `stream` so far has finished.
   * It is recorded only this once, and may outlive the stream. */
  dsdk_status (*record_event)(dsdk_device *device, dsdk_stream *stream, dsdk_event **event,
                              dsdk_sink *sink);
  /* The event may be incomplete, and streams may still be ordered after it. */
  void (*destroy_event)(dsdk_device *device, dsdk_event *event);
  /* Waits for the event. Reports the failure that stuck to its stream at that point, each time
   * that it is asked, and clears nothing. */
  dsdk_status (*wait_event)(dsdk_device *device, dsdk_event *event, uint64_t timeout_ns,
                            dsdk_sink *sink);
  /* Makes later work on `stream` start after `event`, of the same device, without blocking the
   * caller. The event's failure then sticks to `stream` too. */
  dsdk_status (*order_after)(dsdk_device *device, dsdk_stream *stream, dsdk_event *event,
                             dsdk_sink *sink);

  /* Optional, since 1.1. Offering it promises that work behind a failure does run. Each call
   * reports one failure, with its correlation id, of work on any stream that a wait has seen
   * finish: every one once, and a stream's in order. With none left it returns DSDK_OK. It never
   * waits, and waits still report and clear as above.
   * Without it, the host waits for a stream before it queues work that a failure there must not
   * cost: another thread's, or what follows a check of indices and does not depend on it. */
  dsdk_status (*next_failure)(dsdk_device *device, dsdk_sink *sink);
} dsdk_stream_table;

/* ---- Extension: kernels -------------------------------------------------------------------- */

#define DSDK_KERNEL_EXTENSION "dsdk.kernel"
#define DSDK_KERNEL_VERSION 1

/* Type codes, numbered as in DLPack. A bool is one byte that holds 0 or 1. */
#define DSDK_INT 0
#define DSDK_UINT 1
#define DSDK_FLOAT 2
#define DSDK_BFLOAT 4
#define DSDK_COMPLEX 5
#define DSDK_BOOL 6

/* This struct never grows. Vectors and parts of a byte will need a flag in `accepts`. */
typedef struct dsdk_dtype {
  uint8_t code;
  uint8_t bits;   /* a multiple of 8 */
  uint16_t lanes; /* 1 */
} dsdk_dtype;

#define DSDK_MAX_RANK 16 /* for good; a kernel with a lower limit declines the rest in prepare */

/* The operand is one value in host memory, at `scalar`, and all its strides are 0. */
#define DSDK_TENSOR_SCALAR 1
/* The allocation's bytes stay as they are until deallocate, so an executable may keep them
 * packed in a layout of its own. */
#define DSDK_TENSOR_CONSTANT 2

/* Element [i, j, ...] is at byte offset + (i * strides[0] + j * strides[1] + ...) * bits / 8.
 * The host has already promoted and broadcast. An output's elements do not overlap. */
typedef struct dsdk_tensor {
  uint32_t size;
  uint32_t flags; /* DSDK_TENSOR_SCALAR | ... */
  dsdk_dtype dtype;
  uint32_t rank; /* 0 for a tensor of one element */
  const int64_t *shape;
  const int64_t *strides; /* in elements, and signed; 0 where the operand is broadcast */
  uint64_t alignment;     /* a power of two that divides `offset`; at least the element's size */

  /* Zero in prepare. An empty tensor has no valid handle. */
  dsdk_memory memory;
  uint64_t offset;
  const void *scalar; /* valid only until launch returns */

  /* Only in a symbolic graph: the expression of each extent, then of each stride, and then of the
   * offset within its value. The fields above then hold their examples. Since 1.1. */
  const uint32_t *expressions;
} dsdk_tensor;

#define DSDK_ATTRIBUTE_INT 0 /* bools too */
#define DSDK_ATTRIBUTE_FLOAT 1
#define DSDK_ATTRIBUTE_STRING 2
#define DSDK_ATTRIBUTE_INTS 3

/* Only the field that `type` names is set. */
typedef struct dsdk_attribute {
  uint32_t size;
  uint32_t type;
  const char *name;
  int64_t int_value;
  double float_value;
  const char *string_value;
  const int64_t *ints;
  uint64_t int_count;
  /* NULL, unless it varies in a symbolic graph: the expression of each integer. Since 1.1. */
  const uint32_t *expressions;
} dsdk_attribute;

/* One use of an op. Operands and attributes come in the order of the op's reference entry.
 * Every attribute is present; an absent optional input is NULL. Outputs are allocated, and hold
 * garbage. Where an output's size depends on data it has the largest size possible, and the
 * kernel writes the true extent to the op's `count` output. */
typedef struct dsdk_call {
  uint32_t size;
  uint32_t input_count;
  uint32_t output_count;
  uint32_t attribute_count;
  const dsdk_tensor *const *inputs;
  const dsdk_tensor *const *outputs;
  const dsdk_attribute *const *attributes;
  const void *kernel_data; /* dsdk_kernel.data */

  /* Zero in prepare. */
  dsdk_stream *stream;         /* as for upload */
  dsdk_executable *executable; /* as prepare left it */
  dsdk_memory workspace;       /* scratch for this launch alone, if prepare asked for some */
  uint64_t workspace_offset;   /* a multiple of the device's alignment */
} dsdk_call;

/* What prepare returns. It arrives zeroed but for its size, and may be left so. */
typedef struct dsdk_prepared {
  uint32_t size;
  uint32_t reserved;
  dsdk_executable *executable;
  uint64_t workspace_bytes;
} dsdk_prepared;

/* What a kernel takes as it is. With none of these, every operand is dense, row-major, non-empty
 * and at offset 0, and no output overlaps an input. The host adapts the rest with the plugin's
 * dsdk.copy kernel, which should therefore accept strides and offsets. */
#define DSDK_ACCEPTS_STRIDES 1          /* any strides that are not negative, 0 included */
#define DSDK_ACCEPTS_NEGATIVE_STRIDES 2 /* together with DSDK_ACCEPTS_STRIDES */
#define DSDK_ACCEPTS_OFFSETS 4          /* any multiple of dsdk_kernel.alignment */
#define DSDK_ACCEPTS_ALIASING 8         /* the output may be exactly an input, if the op allows */
#define DSDK_ACCEPTS_EMPTY 16           /* empty inputs; with only empty outputs nothing runs */
#define DSDK_ACCEPTS_SCALARS 32         /* DSDK_TENSOR_SCALAR inputs, where the op allows them */
/* The kernel skips an index that is out of range and fails with DSDK_INDEX_ERROR. Without this
 * the host downloads and checks the indices before each launch. */
#define DSDK_ACCEPTS_BAD_INDICES 64
/* A convolution or a pooling is fastest on images [n, c, h, w] whose channels are innermost. In a
 * graph, the host then keeps images so between such kernels. It needs DSDK_ACCEPTS_STRIDES, and
 * the kernel is still given other layouts. Since 1.1. */
#define DSDK_ACCEPTS_CHANNELS_LAST 128

/* One version of an op keeps its operands, attributes and meaning for good. The host ignores a
 * kernel for an op or a version that it does not know. */
typedef struct dsdk_kernel {
  uint32_t size;
  uint32_t op_version;
  const char *op;     /* with its namespace: "dsdk.add"; at most 255 bytes */
  uint32_t accepts;   /* DSDK_ACCEPTS_STRIDES | ... */
  uint32_t alignment; /* that offsets need: a power of two up to 2^24, or 0 for the element's */
  const void *data;   /* the plugin's own, so that one function can serve a family of ops */

  /* Decides from dtypes, shapes, strides, alignment and attributes. To decline, return
   * DSDK_UNSUPPORTED with the reason. The host caches the answer, and launches the result any
   * number of times, on any stream of the device. */
  dsdk_status (*prepare)(dsdk_device *device, const dsdk_call *call, dsdk_prepared *prepared,
                         dsdk_sink *sink);
  /* Runs or queues the op. `call` is what prepare saw, with the launch-time fields filled in;
   * copy what queued work needs from it. */
  dsdk_status (*launch)(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink);
  /* Optional. Called once for each executable that is not NULL, after its work has finished. */
  void (*release)(dsdk_device *device, dsdk_executable *executable);
} dsdk_kernel;

/* An op may have several kernels. The host takes the first that does not decline. */
typedef struct dsdk_kernel_table {
  uint32_t size;
  uint32_t kernel_count; /* at most 65536 */
  const dsdk_kernel *const *kernels;
} dsdk_kernel_table;

/* ---- Extension: custom ops and fusion patterns --------------------------------------------- */

#define DSDK_OP_EXTENSION "dsdk.op"
#define DSDK_OP_VERSION 1

/* Decompositions and patterns are expressions: nested calls of ops, as in
 *   "multiply(x, sigmoid(multiply(x, beta)))"  or  "t = exp(x); divide(t, sum(t, axes=-1))".
 * A name without a namespace is version 1 of the catalogue's op. A text has at most 16384 bytes. */

/* The op does more than compute its outputs. Its calls are never dropped, merged or reordered. */
#define DSDK_OP_SIDE_EFFECTS 1

/* An output's type. It arrives as far as the signature gives it, with -1 for each `?`. */
typedef struct dsdk_result_type {
  uint32_t size;
  uint32_t rank;
  dsdk_dtype dtype;
  uint32_t reserved;
  int64_t shape[DSDK_MAX_RANK];
} dsdk_result_type;

/* A vendor's op. It runs as a standard one does: by a kernel or a graph, else by its
 * decomposition, else by its reference. It needs one of those two, by which conformance tests it.
 * Its functions touch no device, and any threads may call them at once. */
typedef struct dsdk_op {
  uint32_t size;
  uint32_t version;
  const char *name; /* in the plugin's namespace: "acme_npu.swish" */
  const char *doc;
  /* Operands, attributes and the shape rule:
   *   "x[..., k], weight[k, n], bias[n]?, rows[r]: int64, beta=1.0 -> out[..., n]"
   * Extents of one name are equal, `?` after an operand makes it optional, and an attribute has
   * the type of its default. Tensors without a dtype share one of `dtypes`. */
  const char *signature;
  const char *dtypes;        /* "float32 float16" */
  const char *decomposition; /* an expression over the signature's names, or NULL */
  uint32_t flags;            /* DSDK_OP_SIDE_EFFECTS | ... */
  uint32_t ulps;             /* the error that conformance allows beyond the decomposition's own */
  const void *data;          /* arrives as dsdk_call.kernel_data */

  /* Optional: the rest of the shape rule. `call` has no outputs. Refuse a call that makes no
   * sense with DSDK_INVALID_ARGUMENT. */
  dsdk_status (*infer)(const dsdk_call *call, dsdk_result_type *const *outputs,
                       uint32_t output_count, dsdk_sink *sink);
  /* Optional: computes the op on the host. Each tensor is dense, its `memory` is a host address,
   * and real floats are float64. */
  dsdk_status (*reference)(const dsdk_call *call, dsdk_sink *sink);
} dsdk_op;

/* Where a graph computes `match`, and the device takes `replacement`, that runs instead.
 * A name stands for an operand or an attribute's value, the same each time that it appears. */
typedef struct dsdk_pattern {
  uint32_t size;
  uint32_t reserved;
  const char *match;       /* "multiply(x, sigmoid(x))" */
  const char *replacement; /* "acme_npu.swish(x, beta=1.0)" */
} dsdk_pattern;

typedef struct dsdk_op_table {
  uint32_t size;
  uint32_t op_count; /* at most 4096, as is pattern_count */
  const dsdk_op *const *ops;
  uint32_t pattern_count;
  uint32_t reserved;
  const dsdk_pattern *const *patterns; /* tried in order, before the host's own */
} dsdk_op_table;

/* ---- Extension: a graph compiler ----------------------------------------------------------- */

#define DSDK_GRAPH_EXTENSION "dsdk.graph"
#define DSDK_GRAPH_VERSION 1

#define DSDK_NO_VALUE 4294967295

/* One use of an op. Values are numbered: the graph's inputs, then each node's outputs in turn.
 *
 * A value is stored as the tensor that defines it says. A node reads a graph's input just as
 * that is described. It may read another node's output through a view: then its tensor has a
 * shape and strides of its own, and `offset` counts bytes from the value's first element. */
typedef struct dsdk_node {
  uint32_t size;
  uint32_t op_version;
  const char *op;
  const dsdk_call *call;   /* as a kernel's prepare would see it */
  const uint32_t *inputs;  /* each input's value, or DSDK_NO_VALUE if absent; NULL in claim */
  const uint32_t *outputs; /* each output's value; NULL in claim */
} dsdk_node;

/* An extent that each use of a symbolic graph chooses anew. Since 1.1. */
typedef struct dsdk_symbol {
  uint32_t size;
  uint32_t reserved;
  const char *name; /* an identifier, which no other symbol of the graph has */
  int64_t min, max; /* inclusive; `min` is at least 1, and `max` is huge if nothing bounds it */
  int64_t example;
} dsdk_symbol;

#define DSDK_EXPRESSION_CONSTANT 0
#define DSDK_EXPRESSION_ADD 1
#define DSDK_EXPRESSION_MULTIPLY 2
#define DSDK_EXPRESSION_FLOOR_DIVIDE 3 /* rounds down; the divisor is positive */

/* Expressions are numbered: a graph's symbols, then these, each after its operands. Integers that
 * the host knows to be equal have one number. This struct never grows. Since 1.1. */
typedef struct dsdk_expression {
  uint32_t kind; /* DSDK_EXPRESSION_CONSTANT, ... */
  uint32_t reserved;
  uint32_t left, right;
  int64_t constant;
} dsdk_expression;

/* Claimed nodes of one group, each after those that it reads. */
typedef struct dsdk_graph {
  uint32_t size;
  uint32_t node_count;
  uint32_t value_count;
  uint32_t reserved;
  const dsdk_node *const *nodes;
  const dsdk_call *call;   /* the graph's inputs and outputs, as each launch will have them */
  const uint32_t *outputs; /* each output's value; no value appears twice */
  /* For each output, the input that is the very same elements, or DSDK_NO_VALUE. Only with
   * DSDK_ACCEPTS_ALIASING. Every node must see the input as it was before the launch. */
  const uint32_t *aliases;
  /* For each input, 0, or the id of a constant: every launch then passes these same elements.
   * Its `memory` and `offset` are already set, and no queued work writes it, so the compiler may
   * pack it or build it in. Within a process one id means one view (dtype, shape, strides
   * and offset) of one allocation, in whichever graph. */
  const uint64_t *constant_ids;

  /* Zero, and all shapes are static, unless the plugin has dsdk_symbolic_table. Since 1.1. */
  uint32_t symbol_count;
  uint32_t expression_count;
  const dsdk_symbol *const *symbols;
  const dsdk_expression *expressions;
} dsdk_graph;

/* The host's side of one compilation. Any thread may call it, until compile returns. */
typedef struct dsdk_compilation {
  uint32_t size;
  uint32_t reserved;
  void *context; /* the first argument of each function */
  /* `fraction` goes from 0 to 1. If this answers DSDK_CANCELLED, clean up and return that. */
  dsdk_status (*progress)(void *context, double fraction);
  /* Copies the compiled binary, for `load`; call it at most once. The host keeps it on disk, under
   * a key that covers the graph, its constants, the options, and the plugin's and driver's
   * versions. */
  void (*store)(void *context, const void *binary, uint64_t bytes);
} dsdk_compilation;

/* No node reads another's output through a view, so that elementwise nodes can share a loop. */
#define DSDK_GRAPH_NO_VIEWS 1
/* Copies do not end a graph. With DSDK_GRAPH_NO_VIEWS, a dsdk.copy may still read a view, and does
 * so for the other nodes. A write into a part of a tensor arrives as a flat dsdk.scatter, whose
 * indices are a copy of that part's view of a dsdk.iota. No view changes the dtype. (1.1) */
#define DSDK_GRAPH_INNER_COPIES 8

/* In a captured graph, claimed nodes are compiled together, and the rest run as kernels or on
 * the host. An op that stands alone takes a kernel if it has one, and else a graph of its own.
 * Only load and release are optional. */
typedef struct dsdk_graph_table {
  uint32_t size;
  uint32_t flags; /* DSDK_GRAPH_NO_VIEWS | ... */
  /* As for a kernel, and true of every node but dsdk.copy: the host adapts the others' operands
   * with that, so it comes with any strides and offsets, or from a scalar, and claim decides. */
  uint32_t accepts;
  uint32_t alignment;
  uint32_t max_nodes;    /* of one graph; 0 for no limit */
  uint32_t max_operands; /* inputs and outputs of a graph of several nodes; 0 for no limit */

  /* To decline, return DSDK_UNSUPPORTED with the reason. `*group` arrives as 0; only nodes of one
   * group share a graph. The host caches the answer. */
  dsdk_status (*claim)(dsdk_device *device, const dsdk_node *node, uint64_t *group,
                       dsdk_sink *sink);
  /* After DSDK_UNSUPPORTED the host tries smaller graphs, and in the end takes a node as
   * unclaimed. The result is launched any number of times, on any stream of the device. */
  dsdk_status (*compile)(dsdk_device *device, const dsdk_graph *graph,
                         const dsdk_compilation *compilation, dsdk_prepared *prepared,
                         dsdk_sink *sink);
  /* In place of compile, from the intact binary that it stored for an equal graph, perhaps in
   * another process. It is aligned as by malloc. Constants have the same contents, but other ids
   * and handles. After DSDK_UNSUPPORTED the host compiles again. */
  dsdk_status (*load)(dsdk_device *device, const dsdk_graph *graph, const void *binary,
                      uint64_t bytes, dsdk_prepared *prepared, dsdk_sink *sink);
  /* As a kernel's. `call` is the graph's, with the launch-time fields filled in. */
  dsdk_status (*launch)(dsdk_device *device, const dsdk_call *call, dsdk_sink *sink);
  void (*release)(dsdk_device *device, dsdk_executable *executable);
} dsdk_graph_table;

/* ---- Extension: symbolic extents (since 1.1) ----------------------------------------------- */

#define DSDK_SYMBOLIC_EXTENSION "dsdk.symbolic"
#define DSDK_SYMBOLIC_VERSION 1

/* With this, the graph table's compile and load also get graphs that have symbols, so that one
 * compilation serves many shapes. Their result is never launched: the host specialises it for each
 * set of values, and releases it after all its specialisations. `claim` sees only the examples.
 * A binary may be loaded for other examples. After DSDK_UNSUPPORTED from compile or specialize, the
 * host compiles a static graph for the extents at hand. */
typedef struct dsdk_symbolic_table {
  uint32_t size;
  uint32_t reserved;

  /* Returns what the graph table launches and releases, and should be quick. `call` is the graph's
   * at these extents, and its `executable` is the compiled one. `values` has the value of each
   * expression. With them every node is a valid call, each view lies within its value, and no
   * symbolic extent is 0. Alignments, aliases and constants are as compile saw them. */
  dsdk_status (*specialize)(dsdk_device *device, const dsdk_call *call, const int64_t *values,
                            dsdk_prepared *prepared, dsdk_sink *sink);
} dsdk_symbolic_table;

/* ---- Extension: profiler ------------------------------------------------------------------- */

#define DSDK_PROFILER_EXTENSION "dsdk.profiler"
#define DSDK_PROFILER_VERSION 1

#define DSDK_TRACE_KERNEL 0  /* work of a launch: at least one record for each */
#define DSDK_TRACE_COPY 1    /* an upload, download, copy or fill: at least one record for each */
#define DSDK_TRACE_RANGE 2   /* any span of the vendor's choosing */
#define DSDK_TRACE_COUNTER 3 /* a quantity's `value` at `start` */

typedef struct dsdk_trace_record {
  uint32_t size;
  uint32_t kind;           /* DSDK_TRACE_KERNEL, ...; the host skips a kind that it does not know */
  const char *name;        /* may be NULL for a kernel or a copy, which the host then names */
  uint64_t correlation_id; /* from the sink of the call that queued the work, or 0 for none */
  uint64_t start, end;     /* when the work ran, in ticks of the device's clock */
  double value;
} dsdk_trace_record;

typedef struct dsdk_collector {
  uint32_t size;
  uint32_t reserved;
  void *context;
  /* Copies the record and its name. One call at a time, until collect returns. */
  void (*record)(void *context, const dsdk_trace_record *record);
} dsdk_collector;

/* Every function is mandatory. */
typedef struct dsdk_profiler_table {
  uint32_t size;
  uint32_t reserved;

  /* Records the work that is queued from now on, on every stream, and forgets any older record.
   * At most `capacity` records wait to be collected; further ones are dropped and counted.
   * A device that has no timer answers DSDK_UNSUPPORTED. */
  dsdk_status (*start)(dsdk_device *device, uint64_t capacity, dsdk_sink *sink);
  /* Work that is queued from now on is not recorded. Records stay until they are collected. */
  dsdk_status (*stop)(dsdk_device *device, dsdk_sink *sink);
  /* Hands over the records of finished work, each once and in any order, without waiting for the
   * rest. Sets `*dropped` to the number lost since the last call. Before or after stop. */
  dsdk_status (*collect)(dsdk_device *device, const dsdk_collector *collector, uint64_t *dropped,
                         dsdk_sink *sink);
  /* The device's clock now, without waiting for queued work. It may have any origin and any
   * steady rate: the host reads it around a trace, and maps it onto its own. */
  dsdk_status (*read_clock)(dsdk_device *device, uint64_t *ticks, dsdk_sink *sink);
} dsdk_profiler_table;

/* ---- Extension: collectives ---------------------------------------------------------------- */

#define DSDK_COLLECTIVE_EXTENSION "dsdk.collective"
#define DSDK_COLLECTIVE_VERSION 1

/* A part is `count` elements, and N is the number of ranks. In place means that `src` and `dst`
 * are the same part, or that the one part is this rank's own among the N. Only `dst` is written,
 * in place too. A send may finish before its receive begins, or wait for it. */
#define DSDK_COLLECTIVE_ALL_REDUCE 0     /* one part to one; every rank gets the same bits */
#define DSDK_COLLECTIVE_REDUCE 1         /* one part to one; only rank `peer` has a `dst` */
#define DSDK_COLLECTIVE_BROADCAST 2      /* one part to one; only rank `peer` has a `src` */
#define DSDK_COLLECTIVE_ALL_GATHER 3     /* one part to N, in rank order */
#define DSDK_COLLECTIVE_REDUCE_SCATTER 4 /* N parts to one: rank i gets all parts i, reduced */
#define DSDK_COLLECTIVE_ALL_TO_ALL 5     /* N parts to N: part i goes to rank i; never in place */
#define DSDK_COLLECTIVE_SEND 6           /* `src` to another rank, `peer` */
#define DSDK_COLLECTIVE_RECEIVE 7        /* `dst` from `peer`, in the order of its sends */

/* In any order. NaN propagates, integers wrap, and on bools these are or, and, and, or.
 * Of +0 and -0, a minimum or a maximum may be either. */
#define DSDK_REDUCTION_SUM 0
#define DSDK_REDUCTION_PRODUCT 1
#define DSDK_REDUCTION_MIN 2
#define DSDK_REDUCTION_MAX 3

/* One rank's side of a collective. Operands are dense, at any multiple of the element's size,
 * and overlap only if they are in place. */
typedef struct dsdk_collective {
  uint32_t size;
  uint32_t kind;      /* DSDK_COLLECTIVE_ALL_REDUCE, ... */
  dsdk_dtype dtype;   /* never complex: the host passes pairs of floats */
  uint32_t reduction; /* DSDK_REDUCTION_SUM, ...; 0 where the kind reduces nothing */
  uint32_t peer;      /* 0 where the kind names none */
  uint32_t reserved;
  uint64_t count; /* may be 0, and then there is no valid handle */
  dsdk_memory src;
  uint64_t src_offset;
  dsdk_memory dst;
  uint64_t dst_offset;
} dsdk_collective;

/* One rank's place among those that join a communicator. Each rank is a process. */
typedef struct dsdk_membership {
  uint32_t size;
  uint32_t rank;
  uint32_t rank_count;    /* at least 2 */
  uint32_t machine_count; /* over which the ranks are spread */
  const void *unique_id;  /* what create_unique_id wrote on rank 0 */
  /* How long joining, and each collective, may wait for another rank; UINT64_MAX is for ever. It
   * counts from when the stream reaches the collective, and may count anew after each progress. */
  uint64_t timeout_ns;

  /* Since 1.1. Each may be NULL, on all ranks alike, and lasts until create_communicator ends. */
  const uint32_t *job_ranks; /* the number by which the user knows each rank, for messages */
  const char *address;       /* the numeric IP address at which the other ranks reach this one */
  /* For a library that must publish endpoints: gathers `bytes` from each rank's `own` into `all`,
   * in rank order. Every rank calls it as often as the others, on the thread that is joining. It
   * keeps the time-out. Only the job's ranks learn the bytes, as with the unique id. */
  dsdk_status (*share)(void *context, const void *own, void *all, uint32_t bytes, dsdk_sink *sink);
  void *share_context;
} dsdk_membership;

/* The door for a vendor's communication library. The host starts the ranks and carries the unique
 * id between them. What the plugin declines goes through host memory instead.
 *
 * Every rank queues the same collectives on a communicator, in the same order. One that waits for
 * a rank past the time-out fails with DSDK_FAILED as other queued work does, and so does every
 * later one. The plugin need not notice that ranks disagree; if it does, it fails in the same way.
 * Every function is mandatory. */
typedef struct dsdk_collective_table {
  uint32_t size;
  uint32_t unique_id_bytes; /* from 1 to 65536 */

  /* Names a new communicator. The id may never be used, so it holds no resource. Here and in a
   * membership it is aligned to 8 bytes and has unique_id_bytes: one that varies states its length.
   */
  dsdk_status (*create_unique_id)(dsdk_device *device, void *unique_id, dsdk_sink *sink);
  /* Every rank calls this at about the same time, and it may wait for them. Nothing can interrupt
   * it, so keep the time-out, and then fail with DSDK_FAILED. Ranks that the library cannot connect
   * are DSDK_UNSUPPORTED. The host does not try again, even after DSDK_OUT_OF_MEMORY. A device may
   * belong to several communicators. */
  dsdk_status (*create_communicator)(dsdk_device *device, const dsdk_membership *membership,
                                     dsdk_communicator **communicator, dsdk_sink *sink);
  /* Its work has finished or failed. Does not wait for other ranks. */
  void (*destroy_communicator)(dsdk_device *device, dsdk_communicator *communicator);

  /* Runs or queues a group: collectives that make progress together, so that a rank can send and
   * receive at once. None writes what another uses. Ranks group alike, but for sends and receives.
   * `count` is from 1 to 4096. `stream` is as for upload: with one, queue the group, and leave any
   * long wait for other ranks to the stream. Whatever the threading, the host launches on one
   * communicator one call at a time, and orders its groups after each other.
   * DSDK_UNSUPPORTED may depend only on kind, dtype and reduction, so that all ranks decline;
   * sends and receives are declined all or none. A profiler records it as DSDK_TRACE_KERNEL. */
  dsdk_status (*launch)(dsdk_device *device, dsdk_stream *stream, dsdk_communicator *communicator,
                        const dsdk_collective *const *collectives, uint32_t count, dsdk_sink *sink);
  /* Makes this rank's unfinished and later collectives fail soon, whatever the other ranks do;
   * theirs may fail too. It may come from another thread than launch, and more than once. The
   * threading holds, so only a concurrent plugin gets it while a launch blocks. */
  void (*abort)(dsdk_device *device, dsdk_communicator *communicator);
} dsdk_collective_table;

/* ---- The entry point, and helpers that compile into the plugin ----------------------------- */

#if defined(__GNUC__)
#define DSDK_EXPORT __attribute__((visibility("default")))
#define DSDK_PRINTF(string, first) __attribute__((format(printf, string, first)))
#else
#define DSDK_EXPORT
#define DSDK_PRINTF(string, first)
#endif

/* The one exported symbol. It only returns the table: touch the driver in create_plugin. */
DSDK_EXPORT const dsdk_core_table *dsdk_plugin_entry(void);

/* `return dsdk_fail(sink, DSDK_UNSUPPORTED, "rank %u is above 4", rank);` */
DSDK_PRINTF(3, 4)
static inline dsdk_status dsdk_fail(dsdk_sink *sink, dsdk_status status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(sink->text, sink->capacity, format, arguments);
  va_end(arguments);
  return status;
}

/* Copies a struct of any version to yours, which has `capacity` bytes. The fields that `src` lacks
 * become zero, and the copy's size counts only the others. */
static inline void dsdk_read_struct(void *dst, size_t capacity, const void *src) {
  uint32_t size;
  memcpy(&size, src, sizeof size);
  if (size > capacity) size = (uint32_t)capacity;
  size -= size % 8; /* a true size is a multiple of 8; a wrong one must not split a pointer */
  memset(dst, 0, capacity);
  memcpy(dst, src, size);
  memcpy(dst, &size, sizeof size);
}

/* Copies the fields that two versions of a struct share. `dst` keeps its size. */
static inline void dsdk_write_struct(void *dst, const void *src) {
  uint32_t dst_size, src_size;
  memcpy(&dst_size, dst, sizeof dst_size);
  memcpy(&src_size, src, sizeof src_size);
  memcpy(dst, src, dst_size < src_size ? dst_size : src_size);
  memcpy(dst, &dst_size, sizeof dst_size);
}

/* The option's value, or `fallback` if the user did not set it. */
static inline const char *dsdk_find_option(const dsdk_config *config, const char *key,
                                           const char *fallback) {
  for (uint32_t i = 0; i < config->option_count; i++) {
    if (strcmp(config->options[i]->key, key) == 0) return config->options[i]->value;
  }
  return fallback;
}

static inline int dsdk_has_dtype(const dsdk_tensor *tensor, uint8_t code, uint8_t bits) {
  return tensor->dtype.code == code && tensor->dtype.bits == bits;
}

static inline int64_t dsdk_element_count(const dsdk_tensor *tensor) {
  int64_t count = 1;
  for (uint32_t axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
  return count;
}

#ifdef __cplusplus
}
#endif

#endif
