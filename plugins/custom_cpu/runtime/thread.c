#include "runtime/thread.h"

#include <sched.h>
#include <signal.h>

#define SECOND UINT64_C(1000000000)
#define SPIN_NS 100000
#define SPINS_PER_ROUND 32
#define STACK_BYTES (2 << 20) /* kernels stage tiles on the stack, and musl's default is tiny */

dsdk_status thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument,
                         dsdk_sink *sink) {
  /* A fault must still reach its handler, which prints the backtrace. */
  sigset_t blocked, previous;
  sigfillset(&blocked);
  sigdelset(&blocked, SIGSEGV);
  sigdelset(&blocked, SIGBUS);
  sigdelset(&blocked, SIGFPE);
  sigdelset(&blocked, SIGILL);

  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, STACK_BYTES);
  pthread_sigmask(SIG_SETMASK, &blocked, &previous);
  int error = pthread_create(thread, &attributes, run, argument);
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
  pthread_attr_destroy(&attributes);

  if (error) return dsdk_fail(sink, DSDK_FAILED, "cannot start a thread: %s", strerror(error));
  pthread_setname_np(*thread, name);
  return DSDK_OK;
}

void thread_leave_cpu(int cpu) {
  cpu_set_t allowed, others;
  if (cpu < 0 || sched_getcpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed) != 0)
    return;
  others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}

uint64_t monotonic_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (uint64_t)time.tv_sec * SECOND + (uint64_t)time.tv_nsec;
}

struct timespec timespec_of(uint64_t ns) {
  return (struct timespec){.tv_sec = (time_t)(ns / SECOND), .tv_nsec = (long)(ns % SECOND)};
}

deadline deadline_after(uint64_t timeout_ns) {
  if (timeout_ns == 0) return 0;
  deadline start = monotonic_ns();
  return timeout_ns < NEVER - start ? start + timeout_ns : NEVER;
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

bool spin_until(bool (*is_ready)(void *context), void *context) {
  deadline limit = deadline_after(SPIN_NS);
  do {
    for (int i = 0; i < SPINS_PER_ROUND; i++) {
      if (is_ready(context)) return true;
      relax();
    }
    sched_yield(); /* the thread that we wait for may need this CPU */
  } while (monotonic_ns() < limit);
  return is_ready(context);
}

typedef struct {
  const _Atomic uint64_t *word;
  uint64_t value;
} watch;

static bool has_changed(void *context) {
  const watch *self = context;
  return atomic_load(self->word) != self->value;
}

bool spin_until_changed(const _Atomic uint64_t *word, uint64_t value) {
  return spin_until(has_changed, &(watch){word, value});
}

void monitor_init(monitor *self) {
  pthread_condattr_t attributes;
  pthread_condattr_init(&attributes);
  pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
  pthread_cond_init(&self->changed, &attributes);
  pthread_condattr_destroy(&attributes);
  pthread_mutex_init(&self->mutex, NULL);
}

void monitor_destroy(monitor *self) {
  pthread_cond_destroy(&self->changed);
  pthread_mutex_destroy(&self->mutex);
}

void monitor_lock(monitor *self) {
  /* Most holders leave within nanoseconds, and a sleep costs microseconds. */
  for (int i = 0; i < SPINS_PER_ROUND; i++) {
    if (pthread_mutex_trylock(&self->mutex) == 0) return;
    relax();
  }
  pthread_mutex_lock(&self->mutex);
}

void monitor_unlock(monitor *self) { pthread_mutex_unlock(&self->mutex); }

void monitor_wake_all(monitor *self) { pthread_cond_broadcast(&self->changed); }

bool monitor_wait(monitor *self, deadline limit) {
  if (limit == NEVER) return pthread_cond_wait(&self->changed, &self->mutex) == 0;
  if (limit == 0) return false;
  struct timespec time = timespec_of(limit);
  return pthread_cond_timedwait(&self->changed, &self->mutex, &time) == 0;
}
