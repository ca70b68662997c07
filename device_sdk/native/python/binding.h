/* The Python types of device_sdk._native; _native.pyi describes them from the outside. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "../host.h"

typedef struct {
  PyObject_VAR_HEAD PyObject *dtype, *shape;
  PyObject *formulas; /* NULL unless it is symbolic; the numbers below are then its example's */
  dsdk_dtype code;
  int rank;
  char contiguous;
  long long size, low, high; /* elements; and the bytes spanned, relative to the first element */
  int64_t words[]; /* the dtype and rank, the shape, the strides: all that identifies it */
} Layout;

typedef struct {
  PyObject_HEAD
  host_plugin *host;
} Plugin;

typedef struct {
  PyObject_HEAD
  host_device *host;
  uint64_t alignment_cap; /* no kernel tells greater alignments apart */
} Device;

typedef struct Array {
  PyObject_HEAD
  Device *device;
  Layout *layout;
  host_resource *block; /* NULL if there are no bytes */
  long long offset;
  PyObject *formula;  /* of the offset, if that is symbolic; or NULL */
  struct Array *base; /* what it is a view of, which has no base itself; or NULL */
  PyObject *tracker;  /* a framework's, for an array without a base and all its views; or NULL */
  bool read_only;     /* which its views and aliases are too */
} Array;

typedef struct {
  PyObject_HEAD
  host_executable host;
  PyObject *owned; /* the layouts and strings that `host` points into */
  void *storage;
  PyObject *lent; /* the array behind host.lent_workspace, or NULL */
  PyObject *weak_references;
} Executable;

typedef struct Program Program;

extern PyTypeObject LayoutType, PluginType, DeviceType, StreamType, EventType, ArrayType,
    ExecutableType, CompilationType, ProgramType, OpType, CommunicatorType;

static inline const int64_t *layout_shape(const Layout *l) { return l->words + 1; }
static inline const int64_t *layout_strides(const Layout *l) { return l->words + 1 + l->rank; }
static inline size_t layout_bytes(const Layout *l) { return (size_t)Py_SIZE(l) * sizeof(int64_t); }
static inline bool layout_equal(const Layout *a, const Layout *b) {
  return a == b || (a->rank == b->rank && memcmp(a->words, b->words, layout_bytes(a)) == 0);
}

/* layout.c */
/* The positions in device_sdk.symbolic.layouts.Formulas. */
enum { FORMULA_SHAPE, FORMULA_STRIDES, FORMULA_SIZE, FORMULA_LOW, FORMULA_HIGH, FORMULA_DENSE };
PyObject *layout_size(Layout *self, void *unused);

/* recipe.c */
PyObject *run_recipe(PyObject *module, PyObject *args);

/* module.c */
extern PyObject *dtype_codes;
/* Of device_sdk.symbolic: the classes SymInt and SymFloat, and the functions `same` and `measure`.
 */
extern PyObject *symint_type, *symfloat_type, *same_formulas, *measure_formulas;
static inline bool is_symint(PyObject *x) { return (PyObject *)Py_TYPE(x) == symint_type; }
bool dtype_from_object(PyObject *dtype, dsdk_dtype *code);
/* Raises the class of that name in device_sdk.errors. Returns NULL. */
PyObject *raise_error(const char *name, const char *format, ...);
/* Raises what `status` stands for, as a failure of `where`. Returns NULL. */
PyObject *raise_status(dsdk_status status, const host_error *error, void *where);

/* interrupts.c */
void watch_interrupts(void);
void note_interrupt(void);
/* Each is a host_error's `interrupted`. Another framework cannot pass a handler's exception on, so
 * the second has it raised when Python next runs. */
bool check_signals(host_error *error);
bool check_signals_for_framework(host_error *error);
PyObject *close_at_exit(PyObject *module, PyObject *args);

/* Declares `error` and `status`, and makes a call into the host without the GIL. */
#define CALL_HOST(plugin, call)                      \
  host_error error;                                  \
  host_error_init(&error);                           \
  dsdk_status status = host_enter((plugin), &error); \
  if (status == DSDK_OK) {                           \
    error.interrupted = check_signals;               \
    error.caller = PyEval_SaveThread();              \
    status = (call);                                 \
    host_leave(plugin);                              \
    PyEval_RestoreThread(error.caller);              \
  }

/* The same for a call that starts or ends a plugin, and so cannot enter it. `check` is NULL, or
 * the error's `interrupted`. */
#define CALL_UNLOCKED(check, call)    \
  host_error error;                   \
  host_error_init(&error);            \
  error.interrupted = (check);        \
  error.caller = PyEval_SaveThread(); \
  dsdk_status status = (call);        \
  PyEval_RestoreThread(error.caller);

/* CALL_HOST for a device, returning NULL from the caller on failure. */
#define CALL_DEVICE(device, call)                                       \
  do {                                                                  \
    CALL_HOST((device)->host->plugin, call)                             \
    if (status != DSDK_OK) return raise_status(status, &error, device); \
  } while (0)

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* plugin.c */
typedef struct {
  dsdk_config config;
  void *storage; /* for PyMem_Free */
} Config;
bool config_init(Config *config, PyObject *options, const char *cache_dir);
PyObject *open_library(PyObject *module, PyObject *path);

/* array.c */
/* Takes over the reference to `block`, even on failure. */
PyObject *array_new(PyTypeObject *type, Device *device, Layout *layout, host_resource *block,
                    long long offset);
/* Gives a new array `shift` more than the offset of `from`, or than 0, as a formula. */
PyObject *array_shifted(PyObject *array, const Array *from, PyObject *shift);
enum { DISJOINT, IDENTICAL, OVERLAPPING };
int array_relation(const Array *a, const Array *b);
/* 0 at offset 0, else the largest power of two that divides the offset, up to the device's cap. */
uint64_t array_alignment(const Array *array);
static inline PyObject *array_tracker(const Array *a) { return (a->base ? a->base : a)->tracker; }
/* Raises if it is read-only. */
bool array_count_write(const Array *a);

/* bridge.c */
PyObject *bridge_table_address(PyObject *module, PyObject *unused);
PyObject *array_at(PyTypeObject *type, PyObject *const *args, Py_ssize_t count);
PyObject *array_give_address(Array *self, PyObject *unused);

/* communicator.c */
PyObject *create_unique_id(PyObject *module, PyObject *args);

/* executable.c */
/* A converter to the data of a bytes object, which is aligned for any integer. */
int read_numbers(PyObject *bytes, void *pointer);
/* The plugin's reason if it declined; otherwise raises. */
PyObject *refusal(dsdk_status status, const host_error *error, Device *device);

/* tracing.c */
/* While a thread has a tracer, that stands in for its ops, allocations and transfers. */
extern _Thread_local PyObject *tracer;
PyObject *swap_tracer(PyObject *module, PyObject *replacement);
PyObject *current_tracer(PyObject *module, PyObject *unused);
PyObject *array_fake(PyTypeObject *type, PyObject *args);
PyObject *array_embody(Array *self, PyObject *args);
PyObject *array_note_write(Array *self, PyObject *unused);
static inline bool is_fake(const Array *a) { return a->block && a->block->fake; }
/* For a fake tensor that is used outside its trace. Returns NULL. */
PyObject *raise_fake(void);

/* guards.c */
PyObject *first_in_doubt(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* op.c */
/* Which of this thread's ops go to the interceptor: those on a tracked array, all, or none. */
enum { INTERCEPT_TRACKED = 1, INTERCEPT_ALL = 2 };
extern _Thread_local int interception;
PyObject *swap_interception(PyObject *module, PyObject *args);

/* profile.c */
/* The observer is called with each device that is opened, before any thread can use it. */
PyObject *set_device_observer(PyObject *module, PyObject *function);
bool announce_device(Device *device);
PyObject *device_start_profile(Device *self, PyObject *args);
PyObject *device_stop_profile(Device *self, PyObject *args);
PyObject *device_take_profile(Device *self, PyObject *unused);
PyObject *device_record_fallback(Device *self, PyObject *args);

/* recorded.c */
struct bridge_program;
PyObject *export_recorded(PyObject *module, PyObject *args);
PyObject *expire_recorded(PyObject *module, PyObject *unused);
host_device *recorded_device(const struct bridge_program *program);
/* These two are `launch` and `release_program` of host/bridge.h. */
dsdk_status recorded_launch(const struct bridge_program *program, const void *const *arguments,
                            void **results, bool *served, host_error *error);
void recorded_release(struct bridge_program *program);

/* scalar.c */
bool scalar_store(PyObject *value, dsdk_dtype dtype, host_cell *cell);

/* program.c */
/* `arguments` are the operands and then the outputs given, if any. Returns the result, or a
 * tuple of several, or None if outputs were given. */
PyObject *program_run(Program *program, Device *device, PyObject *const *arguments,
                      PyTypeObject *result_type);
const host_program *program_host(const Program *program);
/* Whether it needs no Python to run, and has at most so many slots and scalars. */
enum { NATIVE_SLOTS = 64 };
bool program_is_native(const Program *program);
/* Runs such a program without the GIL. Each result gets an address, as a bridge's blocks do. */
dsdk_status program_run_native(const Program *program, host_device *device, host_slot *slots,
                               void **results, host_error *error);
