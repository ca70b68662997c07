/* Ctrl-C: it ends a wait, and the process then exits without finishing its queued work. */
#include "binding.h"

#include <signal.h>
#include <time.h>
#include <unistd.h>

#define PATIENCE_NS INT64_C(500000000) /* for queued work, at an exit after Ctrl-C */

static atomic_bool seen;
static void (*python_handler)(int);

void note_interrupt(void) { seen = true; }

static void on_interrupt(int number) {
  note_interrupt();
  python_handler(number);
}

/* A program may catch KeyboardInterrupt and then exit, which leaves no other trace. */
void watch_interrupts(void) {
  struct sigaction action;
  if (python_handler || sigaction(SIGINT, NULL, &action) || action.sa_flags & SA_SIGINFO ||
      action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
    return;
  }
  python_handler = action.sa_handler;
  action.sa_handler = on_interrupt;
  sigaction(SIGINT, &action, NULL);
}

static bool run_handlers(void) {
  if (PyErr_CheckSignals() == 0) return false;
  if (!PyErr_ExceptionMatches(PyExc_Exception)) note_interrupt(); /* or a handler's sys.exit */
  return true;
}

bool check_signals(host_error *error) {
  PyEval_RestoreThread(error->caller);
  bool raised = run_handlers();
  PyEval_SaveThread();
  return raised;
}

static int raise_again(void *exception) {
  PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
  Py_DECREF(exception);
  return -1;
}

bool check_signals_for_framework(host_error *error) {
  if (!PyGILState_GetThisThreadState()) return false;
  PyGILState_STATE state = PyGILState_Ensure();
  bool raised = !PyErr_Occurred() && run_handlers();
  if (raised) {
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    Py_AddPendingCall(raise_again, exception);
    host_fail(error, DSDK_CANCELLED, "the wait for the device was interrupted");
  }
  PyGILState_Release(state);
  return raised;
}

/* ---- The exit ------------------------------------------------------------------------------ */

static int64_t deadline;
static int status_for_success;

static int64_t now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static bool gives_up(host_error *error) { return check_signals(error) || now() > deadline; }

/* A driver's own exit handlers would wait for its work, or free what that is using. */
static void leave(int status, void *unused) {
  fflush(NULL);
  _exit(status ? status : status_for_success);
}

PyObject *close_at_exit(PyObject *module, PyObject *args) {
  Plugin *plugin;
  if (!PyArg_ParseTuple(args, "O!", &PluginType, &plugin)) return NULL;
  PyObject *uncaught = PySys_GetObject("last_value");
  if (uncaught && PyErr_GivenExceptionMatches(uncaught, PyExc_KeyboardInterrupt)) note_interrupt();
  if (!deadline) deadline = seen ? now() + PATIENCE_NS : INT64_MAX;

  CALL_UNLOCKED(gives_up, host_plugin_close(plugin->host, &error))
  if (status == DSDK_OK) Py_RETURN_TRUE;
  if (status != HOST_INTERRUPTED && status != DSDK_CANCELLED) {
    return raise_status(status, &error, plugin);
  }
  if (deadline == INT64_MAX) {
    deadline = now();
    status_for_success = 128 + SIGINT;
  }
  PyErr_Clear();
  on_exit(leave, NULL);
  Py_RETURN_FALSE;
}
