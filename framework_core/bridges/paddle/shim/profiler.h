// Gives Paddle's profiler the records of profiling.py.
#pragma once

#include "interpose.h"
#include "objects.h"
#include "paddle/phi/api/profiler/trace_event.h"

namespace shim {

// Calls a method of the tracer.
inline Ref ask_tracer(const char *method) {
  return Ref(PyObject_CallMethod(hooks.tracer, method, nullptr));
}

// Paddle finds a kernel's operator through the call that has the same correlation id.
inline void add_records(void *collector) {
  void (*add_call)(void *, void *), (*add_work)(void *, void *);
  Library paddle("libpaddle.so");
  paddle.find("profiler_add_runtime_trace_event", add_call);
  paddle.find("profiler_add_device_trace_event", add_work);
  Ref records = ask_tracer("collect");
  for (Py_ssize_t i = 0; i < PyList_Size(records); i++) {
    int is_copy;
    const char *name;
    unsigned long long bytes, thread, called, returned, start, end, card, stream;
    if (!PyArg_ParseTuple(PyList_GetItem(records, i), "psKKKKKKKK", &is_copy, &name, &bytes,
                          &thread, &called, &returned, &start, &end, &card, &stream)) {
      fail_as_python_did();
    }
    uint32_t id = i + 1;
    phi::RuntimeTraceEvent call(is_copy ? "copy" : "launch", called, returned, getpid(), thread, id,
                                0);
    phi::DeviceTraceEvent work(name, phi::TracerEventType::Kernel, start, end, card, 0, stream, id,
                               phi::KernelEventInfo{});
    if (is_copy) {
      work.type = phi::TracerEventType::Memcpy;
      work.memcpy_info = {bytes, {}, {}, {}};
    }
    add_call(collector, &call);
    add_work(collector, &work);
  }
}

}  // namespace shim
