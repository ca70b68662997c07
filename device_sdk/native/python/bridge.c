/* The table of host/bridge.h, and the way between its addresses and arrays. */
#include "binding.h"

#include "../../host/bridge.h"

static _Thread_local host_error last;

/* A failure of earlier work names its op, which only Python knows. */
static const char *failure(void) {
  static _Thread_local char named[HOST_TEXT + 128];
  if (!last.queued || last.label < HOST_LABELS || !Py_IsInitialized()) return last.text;
  PyGILState_STATE gil = PyGILState_Ensure();
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyObject *status = PyImport_ImportModule("device_sdk.status");
  PyObject *name = status ? PyObject_CallMethod(status, "name_of", "i", last.label) : NULL;
  const char *op = name ? PyUnicode_AsUTF8AndSize(name, NULL) : NULL;
  snprintf(named, sizeof named, "%.96s, queued earlier, failed: %s", op ? op : "work", last.text);
  Py_XDECREF(name);
  Py_XDECREF(status);
  PyErr_Restore(type, value, traceback);
  PyGILState_Release(gil);
  return named;
}

/* Returns the status of `call`, which is made without the GIL: a plugin may need that. */
#define RETURN_UNLOCKED(device, call)                                      \
  host_plugin *plugin = (device)->plugin;                                  \
  host_error_init(&last);                                                  \
  HOST_TRY(host_enter(plugin, &last));                                     \
  PyThreadState *thread = PyGILState_Check() ? PyEval_SaveThread() : NULL; \
  dsdk_status status = (call);                                             \
  host_leave(plugin);                                                      \
  if (thread) PyEval_RestoreThread(thread);                                \
  return status == HOST_INTERRUPTED ? DSDK_FAILED : status

/* The failure's record for a wait. A caller that gives a time-out answers signals itself. */
static host_error *for_wait(uint64_t timeout_ns) {
  if (timeout_ns == HOST_FOR_EVER) last.interrupted = check_signals_for_framework;
  return &last;
}

static dsdk_status allocate_on(host_device *device, uint64_t bytes, void **address) {
  host_resource *block;
  *address = NULL;
  HOST_TRY(host_allocate(host_current_stream(device), bytes, &block, &last));
  dsdk_status status = block ? host_give_address(block, address, &last) : DSDK_OK;
  host_drop(block);
  return status;
}

static dsdk_status allocate(host_device *device, uint64_t bytes, void **address) {
  RETURN_UNLOCKED(device, allocate_on(device, bytes, address));
}

static host_device *device_of(const void *address) {
  uint64_t offset;
  host_resource *block = host_block_at(address, &offset);
  host_device *device = block ? block->device : NULL;
  host_drop(block);
  return device;
}

/* ---- Transfers ----------------------------------------------------------------------------- */

typedef struct {
  host_stream *stream;
  host_resource *block;
  uint64_t offset;
} range;

/* The caller owns the allocation for the length of its call, so no reference is kept. */
static dsdk_status find(host_stream *stream, const void *address, uint64_t bytes, range *found) {
  host_resource *block = found->block = host_block_at(address, &found->offset);
  host_drop(block);
  if (!block || bytes > block->bytes - found->offset) {
    return host_fail(&last, DSDK_INVALID_ARGUMENT,
                     "%llu bytes at %p are not within an allocation of a device",
                     (unsigned long long)bytes, address);
  }
  bool fits = stream && stream->device == block->device;
  found->stream = fits ? stream : host_current_stream(block->device);
  return DSDK_OK;
}

static dsdk_status upload_to(range to, const void *src, uint64_t bytes) {
  to.block->writes++;
  RETURN_UNLOCKED(to.block->device, host_upload(to.stream, to.block, to.offset, src, bytes, &last));
}

static dsdk_status download_from(range from, void *dst, uint64_t bytes) {
  RETURN_UNLOCKED(from.block->device, host_download(from.stream, dst, from.block, from.offset,
                                                    bytes, for_wait(HOST_FOR_EVER)));
}

static dsdk_status copy_on_device(range to, range from, uint64_t bytes) {
  to.block->writes++;
  RETURN_UNLOCKED(to.block->device,
                  host_copy(to.stream, to.block, to.offset, from.block, from.offset, bytes, &last));
}

static dsdk_status fill_on_device(range to, uint8_t value, uint64_t bytes) {
  to.block->writes++;
  RETURN_UNLOCKED(to.block->device, host_fill(to.stream, to.block, to.offset, value, bytes, &last));
}

static dsdk_status upload(host_stream *stream, void *dst, const void *src, uint64_t bytes) {
  range to;
  if (!bytes) return DSDK_OK;
  HOST_TRY(find(stream, dst, bytes, &to));
  return upload_to(to, src, bytes);
}

static dsdk_status download(host_stream *stream, void *dst, const void *src, uint64_t bytes) {
  range from;
  if (!bytes) return DSDK_OK;
  HOST_TRY(find(stream, src, bytes, &from));
  return download_from(from, dst, bytes);
}

/* Uploads the bytes of `from`, or with none, `value`. */
static dsdk_status through_host(range to, const range *from, uint8_t value, uint64_t bytes) {
  void *staged = malloc(bytes);
  if (!staged) return host_fail(&last, DSDK_OUT_OF_MEMORY, "no host memory is left");
  if (!from) memset(staged, value, bytes);
  dsdk_status status = from ? download_from(*from, staged, bytes) : DSDK_OK;
  if (status == DSDK_OK) status = upload_to(to, staged, bytes);
  free(staged);
  return status;
}

static dsdk_status copy(host_stream *stream, void *dst, const void *src, uint64_t bytes) {
  range to, from;
  if (!bytes || dst == src) return DSDK_OK;
  HOST_TRY(find(stream, dst, bytes, &to));
  HOST_TRY(find(stream, src, bytes, &from));
  if (to.block != from.block || to.offset >= from.offset + bytes ||
      from.offset >= to.offset + bytes) {
    dsdk_status status = copy_on_device(to, from, bytes);
    if (status != DSDK_UNSUPPORTED || last.queued) return status;
  }
  return through_host(to, &from, 0, bytes);
}

static dsdk_status fill(host_stream *stream, void *dst, uint8_t value, uint64_t bytes) {
  range to;
  if (!bytes) return DSDK_OK;
  HOST_TRY(find(stream, dst, bytes, &to));
  dsdk_status status = fill_on_device(to, value, bytes);
  return status == DSDK_UNSUPPORTED && !last.queued ? through_host(to, NULL, value, bytes) : status;
}

/* ---- Streams, events and the device -------------------------------------------------------- */

static dsdk_status create_stream(host_device *device, host_stream **stream) {
  RETURN_UNLOCKED(device, host_stream_acquire(device, stream, &last));
}

static dsdk_status push_stream(host_stream *stream) {
  if (host_push_stream(stream)) return DSDK_OK;
  return host_fail(&last, DSDK_OUT_OF_MEMORY, "no host memory is left");
}

static dsdk_status wait_stream(host_stream *stream, uint64_t timeout_ns) {
  RETURN_UNLOCKED(stream->device, host_stream_wait(stream, timeout_ns, for_wait(timeout_ns)));
}

static bool ask_to_stop(host_error *error) { return (*(int (**)(void))error->caller)(); }

static dsdk_status finish_unless_stopped(host_stream *stream, int (*stops)(void)) {
  host_error error; /* `stops` may call this table, and so reset `last` */
  host_error_init(&error);
  error.interrupted = stops ? ask_to_stop : NULL;
  error.caller = &stops;
  dsdk_status status = host_stream_finish(stream, HOST_FOR_EVER, &error);
  if (status != DSDK_OK) last = error;
  return status;
}

static dsdk_status finish_stream(host_stream *stream, int (*stops)(void)) {
  RETURN_UNLOCKED(stream->device, finish_unless_stopped(stream, stops));
}

static dsdk_status record_event(host_stream *stream, host_resource **event) {
  RETURN_UNLOCKED(stream->device, host_event_record(stream, event, &last));
}

static dsdk_status wait_event(host_resource *event, uint64_t timeout_ns) {
  if (!event) return DSDK_OK;
  RETURN_UNLOCKED(event->device, host_event_wait(event, timeout_ns, for_wait(timeout_ns)));
}

static dsdk_status order_after(host_stream *stream, host_resource *event) {
  if (!event) return DSDK_OK;
  RETURN_UNLOCKED(event->device, host_order_after(stream, event, &last));
}

static dsdk_status synchronize(host_device *device) {
  RETURN_UNLOCKED(device, host_device_synchronize(device, for_wait(HOST_FOR_EVER)));
}

static dsdk_status empty_cache(host_device *device) {
  RETURN_UNLOCKED(device, host_empty_cache(device, &last));
}

static dsdk_status read_memory(host_device *device, bridge_memory *memory) {
  host_statistics now = host_memory_statistics(device);
  *memory = (bridge_memory){
      .allocated = now.allocated, .peak_allocated = now.peak_allocated, .reserved = now.reserved};
  dsdk_status status =
      host_memory_capacity(device, &memory->free_bytes, &memory->total_bytes, &last);
  return status == DSDK_UNSUPPORTED ? DSDK_OK : status;
}

static dsdk_status memory(host_device *device, bridge_memory *result) {
  RETURN_UNLOCKED(device, read_memory(device, result));
}

static dsdk_status launch(const bridge_program *program, const void *const *arguments,
                          void **results, bool *served) {
  RETURN_UNLOCKED(recorded_device(program),
                  recorded_launch(program, arguments, results, served, &last));
}

PyObject *bridge_table_address(PyObject *module, PyObject *unused) {
  static const bridge_table table = {
      .failure = failure,
      .allocate = allocate,
      .deallocate = host_take_address,
      .device_of = device_of,
      .upload = upload,
      .download = download,
      .copy = copy,
      .fill = fill,
      .current_stream = host_current_stream,
      .create_stream = create_stream,
      .destroy_stream = host_stream_release,
      .push_stream = push_stream,
      .pop_stream = host_pop_stream,
      .wait_stream = wait_stream,
      .finish_stream = finish_stream,
      .record_event = record_event,
      .destroy_event = host_drop,
      .wait_event = wait_event,
      .order_after = order_after,
      .synchronize = synchronize,
      .empty_cache = empty_cache,
      .memory = memory,
      .launch = launch,
      .release_program = recorded_release,
  };
  return PyLong_FromVoidPtr((void *)&table);
}

/* ---- Arrays -------------------------------------------------------------------------------- */

PyObject *array_at(PyTypeObject *type, PyObject *const *args, Py_ssize_t count) {
  if (count != 3 || !PyObject_TypeCheck(args[0], &DeviceType) ||
      !Py_IS_TYPE(args[2], &LayoutType)) {
    return raise_error("DTypeError", "_at takes a device, an address and a layout");
  }
  Device *device = (Device *)args[0];
  Layout *layout = (Layout *)args[2];
  void *address = PyLong_AsVoidPtr(args[1]);
  if (PyErr_Occurred()) return NULL;
  if (!layout->size) return array_new(type, device, layout, NULL, 0);
  uint64_t offset = 0;
  host_resource *block = host_block_at(address, &offset);
  long long start = (long long)offset;
  if (block && block->device == device->host && start + layout->low >= 0 &&
      start + layout->high <= (long long)block->bytes && start % (layout->code.bits / 8) == 0) {
    return array_new(type, device, layout, block, start);
  }
  host_drop(block);
  return raise_error("InvalidArgumentError", "%R at %p is not within an allocation of %S", layout,
                     address, device);
}

PyObject *array_give_address(Array *self, PyObject *unused) {
  if (is_fake(self)) return raise_fake();
  void *address = NULL;
  if (self->block) CALL_DEVICE(self->device, host_give_address(self->block, &address, &error));
  return PyLong_FromVoidPtr(address);
}
