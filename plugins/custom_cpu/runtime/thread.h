/* What streams and the pool need from the operating system. */
#pragma once

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "device_sdk.h"

/* Starts a thread that inherits the caller's affinity and takes no signal that is meant for the
 * application. `name` has at most 15 characters. */
dsdk_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                         dsdk_sink *sink);

/* Moves the calling thread to another CPU that it may use, if it is on `cpu`. It stays free to
 * move. */
void thread_leave_cpu(int cpu);

/* Polls for about as long as sleeping and being woken would take. Returns the last answer. */
bool spin_until(bool (*is_ready)(void *context), void *context);
/* The same, for `*word` to differ from `value`. */
bool spin_until_changed(const _Atomic uint64_t *word, uint64_t value);

uint64_t monotonic_ns(void);
struct timespec timespec_of(uint64_t ns);

/* A time on that clock. */
typedef uint64_t deadline;
#define NEVER UINT64_MAX
deadline deadline_after(uint64_t timeout_ns);

/* A lock with a condition variable. */
typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t changed;
} monitor;

void monitor_init(monitor *self);
void monitor_destroy(monitor *self);
void monitor_lock(monitor *self);
void monitor_unlock(monitor *self);
void monitor_wake_all(monitor *self);
/* Sleeps with the lock released, and may wake for no reason. False once `limit` has passed. */
bool monitor_wait(monitor *self, deadline limit);
