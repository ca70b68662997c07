/* The way into Python and to the devices, which closes before the interpreter exits. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>

#include "internal.h"

const bridge_table *host;
dsdk_ort_hooks hooks;

static atomic_bool is_open;
static atomic_int inside;

static _Thread_local struct {
  OrtErrorCode code;
  char message[8192];
} last;

static void forget_other_threads(void) { inside = 0; }

void dsdk_ort_install(uintptr_t table, const dsdk_ort_hooks *given) {
  host = (const bridge_table *)table;
  hooks = *given;
  pthread_atfork(NULL, NULL, forget_other_threads);
  is_open = true;
}

int dsdk_ort_close(void) {
  is_open = false;
  return inside;
}

bool enter(void) {
  inside++;
  if (is_open) return true;
  inside--;
  dsdk_ort_fail(ORT_FAIL, "the provider needs Python, which is exiting");
  return false;
}

bool leave(bool succeeded) {
  inside--;
  return succeeded;
}

void dsdk_ort_fail(OrtErrorCode code, const char *message) {
  last.code = code;
  snprintf(last.message, sizeof last.message, "%s", message);
}

const char *failure_message(void) { return last.message; }

OrtStatus *failure(const OrtApi *api) {
  return api->CreateStatus(last.code ? last.code : ORT_FAIL, last.message);
}

OrtStatus *out_of_memory(const OrtApi *api) {
  return api->CreateStatus(ORT_FAIL, "no host memory is left");
}
