/* The one door into a plugin. It enforces the threading that the plugin declared. */
#include <signal.h>

#include "internal.h"

/* The plugin whose code this thread is running, if that plugin takes one call at a time. */
static _Thread_local const host_plugin *inside;

static dsdk_status perform(host_plugin *plugin, host_request *r) {
  const dsdk_core_table *core = &plugin->core;
  const dsdk_memory_table *memory = &plugin->memory;
  const dsdk_stream_table *streams = &plugin->streams;
  const dsdk_collective_table *collectives = &plugin->collectives;
  dsdk_device *device = r->device ? r->device->handle : NULL;
  dsdk_sink *sink = &r->sink;

  switch (r->name) {
    case CALL_CREATE_PLUGIN:
      return core->create_plugin(&plugin->services, r->in, &plugin->handle, r->out, sink);
    case CALL_GET_EXTENSION:
      r->in = core->get_extension(plugin->handle, r->in, (uint32_t)r->amount);
      break;
    case CALL_DESCRIBE_DEVICE:
      return core->describe_device(plugin->handle, (uint32_t)r->amount, r->out, sink);
    case CALL_OPEN_DEVICE:
      return core->open_device(plugin->handle, (uint32_t)r->amount, r->in, r->out, sink);
    case CALL_ALLOCATE: return core->allocate(device, r->amount, &r->memory, sink);
    case CALL_UPLOAD:
      return core->upload(device, r->stream, r->memory, r->offset, r->in, r->amount, sink);
    case CALL_DOWNLOAD:
      return core->download(device, r->stream, r->out, r->memory, r->offset, r->amount, sink);
    case CALL_COPY:
      return memory->copy(device, r->stream, r->memory, r->offset, r->source, r->source_offset,
                          r->amount, sink);
    case CALL_COPY_PEER:
      return memory->copy_peer(device, r->stream, r->memory, r->offset, r->peer->handle, r->source,
                               r->source_offset, r->amount, sink);
    case CALL_FILL:
      return memory->fill(device, r->stream, r->memory, r->offset, (uint8_t)r->source, r->amount,
                          sink);
    case CALL_ALLOCATE_PINNED: return memory->allocate_pinned(device, r->amount, &r->out, sink);
    case CALL_MAP: return memory->map(device, r->memory, r->out, sink);
    case CALL_IMPORT:
      return memory->import_memory(device, r->out, r->amount, r->release, (void *)r->in, &r->memory,
                                   sink);
    case CALL_STATISTICS: return memory->statistics(device, &r->offset, &r->amount, sink);
    case CALL_CREATE_STREAM: return streams->create_stream(device, &r->stream, sink);
    case CALL_WAIT_STREAM:
    case CALL_DRAIN_STREAM: return streams->wait_stream(device, r->stream, r->amount, sink);
    case CALL_RECORD_EVENT: return streams->record_event(device, r->stream, r->out, sink);
    case CALL_WAIT_EVENT: return streams->wait_event(device, r->out, r->amount, sink);
    case CALL_ORDER_AFTER: return streams->order_after(device, r->stream, r->out, sink);
    case CALL_NEXT_FAILURE: return streams->next_failure(device, sink);
    case CALL_PREPARE: return r->kernel->prepare(device, r->in, r->out, sink);
    case CALL_LAUNCH: return r->kernel->launch(device, r->in, sink);
    case CALL_CLAIM: return plugin->graph.claim(device, r->in, r->out, sink);
    case CALL_COMPILE: return plugin->graph.compile(device, r->in, r->compilation, r->out, sink);
    case CALL_LOAD: return plugin->graph.load(device, r->in, r->binary, r->amount, r->out, sink);
    case CALL_SPECIALIZE:
      return plugin->symbolic.specialize(device, r->in, r->values, r->out, sink);
    case CALL_START_PROFILER: return plugin->profiler.start(device, r->amount, sink);
    case CALL_STOP_PROFILER: return plugin->profiler.stop(device, sink);
    case CALL_COLLECT: return plugin->profiler.collect(device, r->in, &r->amount, sink);
    case CALL_READ_CLOCK: return plugin->profiler.read_clock(device, &r->amount, sink);
    case CALL_CREATE_UNIQUE_ID: return collectives->create_unique_id(device, r->out, sink);
    case CALL_CREATE_COMMUNICATOR:
      return collectives->create_communicator(device, r->in, r->out, sink);
    case CALL_LAUNCH_COLLECTIVES:
      return collectives->launch(device, r->stream, r->out, r->in, r->count, sink);
    case CALL_DEALLOCATE: core->deallocate(device, r->memory); break;
    case CALL_DEALLOCATE_PINNED: memory->deallocate_pinned(device, r->out); break;
    case CALL_DESTROY_EVENT: streams->destroy_event(device, r->out); break;
    case CALL_RELEASE: r->kernel->release(device, r->out); break;
    case CALL_ABORT: collectives->abort(device, r->out); break;
    case CALL_DESTROY_COMMUNICATOR: collectives->destroy_communicator(device, r->out); break;
    case CALL_DESTROY_STREAM: streams->destroy_stream(device, r->stream); break;
    case CALL_CLOSE_DEVICE: core->close_device(device); break;
    case CALL_DESTROY_PLUGIN: core->destroy_plugin(plugin->handle); break;
  }
  return DSDK_OK;
}

static void *serve(void *argument) {
  host_plugin *plugin = argument;
  host_gate *gate = &plugin->gate;
  inside = plugin;
  pthread_mutex_lock(&gate->mailbox);
  while (!gate->stop) {
    if (gate->request) {
      gate->request->status = perform(plugin, gate->request);
      gate->request = NULL;
      pthread_cond_signal(&gate->changed);
    }
    pthread_cond_wait(&gate->changed, &gate->mailbox);
  }
  pthread_mutex_unlock(&gate->mailbox);
  return NULL;
}

static dsdk_status hand_over(host_gate *gate, host_request *request) {
  pthread_mutex_lock(&gate->mailbox);
  gate->request = request;
  pthread_cond_signal(&gate->changed);
  while (gate->request) pthread_cond_wait(&gate->changed, &gate->mailbox);
  pthread_mutex_unlock(&gate->mailbox);
  return request->status;
}

dsdk_status gate_open(host_plugin *plugin, host_error *error) {
  host_gate *gate = &plugin->gate;
  *gate = (host_gate){.turn = PTHREAD_MUTEX_INITIALIZER,
                      .mailbox = PTHREAD_MUTEX_INITIALIZER,
                      .changed = PTHREAD_COND_INITIALIZER};
  if (plugin->core.threading != DSDK_THREADING_DEDICATED) return DSDK_OK;
  sigset_t interrupt, previous; /* Ctrl-C is for the application's threads */
  sigemptyset(&interrupt);
  sigaddset(&interrupt, SIGINT);
  pthread_sigmask(SIG_BLOCK, &interrupt, &previous);
  int failure = pthread_create(&gate->thread, NULL, serve, plugin);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  if (!failure) return DSDK_OK;
  return host_fail(error, DSDK_FAILED, "cannot start the plugin's thread: %s", strerror(failure));
}

void gate_close(host_plugin *plugin) {
  host_gate *gate = &plugin->gate;
  if (plugin->core.threading != DSDK_THREADING_DEDICATED) return;
  pthread_mutex_lock(&gate->mailbox);
  gate->stop = true;
  pthread_cond_signal(&gate->changed);
  pthread_mutex_unlock(&gate->mailbox);
  pthread_join(gate->thread, NULL);
}

#define REENTERED "the device was used from inside a call to its own plugin"

void lock_init(pthread_mutex_t *lock) {
  pthread_mutexattr_t checked;
  pthread_mutexattr_init(&checked);
  pthread_mutexattr_settype(&checked, PTHREAD_MUTEX_ERRORCHECK);
  pthread_mutex_init(lock, &checked);
  pthread_mutexattr_destroy(&checked);
}

dsdk_status lock_for_calls(const host_device *device, pthread_mutex_t *lock, host_error *error) {
  const host_plugin *plugin = device->plugin;
  bool is_inside = plugin->core.threading != DSDK_THREADING_CONCURRENT && inside == plugin;
  return is_inside || pthread_mutex_lock(lock) ? host_fail(error, DSDK_FAILED, REENTERED) : DSDK_OK;
}

static dsdk_status take_turn(host_plugin *plugin, host_request *request) {
  if (inside == plugin) return dsdk_fail(&request->sink, DSDK_FAILED, REENTERED);
  const host_plugin *outer = inside;
  inside = plugin;
  pthread_mutex_lock(&plugin->gate.turn);
  dsdk_status status = plugin->core.threading == DSDK_THREADING_DEDICATED
                           ? hand_over(&plugin->gate, request)
                           : perform(plugin, request);
  pthread_mutex_unlock(&plugin->gate.turn);
  inside = outer;
  return status;
}

dsdk_status gate_call(host_plugin *plugin, host_request *request, host_error *error) {
  host_error unread;
  if (!error) error = &unread;
  if (request->device && request->name < CALL_DEALLOCATE) {
    HOST_TRY(device_check(request->device, error));
  }
  error->text[0] = '\0';
  request->sink.size = sizeof request->sink;
  request->sink.capacity = HOST_TEXT;
  request->sink.text = error->text;

  dsdk_status status = plugin->core.threading == DSDK_THREADING_CONCURRENT
                           ? perform(plugin, request)
                           : take_turn(plugin, request);
  if (status == DSDK_OK) return DSDK_OK;

  error->text[HOST_TEXT - 1] = '\0';
  error->label = (uint16_t)request->sink.correlation_id;
  error->queued = request->name == CALL_WAIT_STREAM || request->name == CALL_WAIT_EVENT ||
                  request->name == CALL_DRAIN_STREAM;
  if (status == DSDK_DEVICE_LOST && request->device) device_mark_lost(request->device, error->text);
  bool known = status > DSDK_OK && status <= DSDK_CANCELLED;
  if (known && (status != DSDK_TIMEOUT || error->queued)) return status;
  if (!error->text[0]) snprintf(error->text, HOST_TEXT, "the plugin returned status %d", status);
  return DSDK_FAILED;
}
