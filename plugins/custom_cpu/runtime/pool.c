#include "runtime/pool.h"

#include "runtime/host.h"
#include "runtime/thread.h"

/* One call of pool_run. It lives on the caller's stack. */
typedef struct {
  work_split work;
  range_function *run;
  void *context;
  int slots;
  int slots_taken;          /* under the pool's lock */
  _Atomic uint64_t helpers; /* threads that use the job; written under the pool's lock */
  _Atomic int64_t next;     /* the first item that nobody has claimed */
} job;

struct thread_pool {
  const dsdk_host *host;
  monitor monitor;
  job *offered;            /* one at a time, because one job can occupy every thread */
  _Atomic uint64_t offers; /* changes when there is news for the helpers; written under the lock */
  bool stopping;
  int helper_count;
  pthread_t helpers[];
};

/* Claims and runs one range. False if none is left. */
static bool advance(job *job, int slot) {
  int64_t begin = atomic_fetch_add(&job->next, job->work.grain);
  int64_t left = job->work.count - begin;
  if (left <= 0) return false;
  job->run(job->context, begin, begin + (left < job->work.grain ? left : job->work.grain), slot);
  return true;
}

/* The pool is locked on entry and on return. */
static void help(thread_pool *pool, job *job) {
  int slot = job->slots_taken++;
  job->helpers++;
  monitor_unlock(&pool->monitor);
  while (advance(job, slot)) continue;
  monitor_lock(&pool->monitor);
  if (--job->helpers == 0) monitor_wake_all(&pool->monitor);
}

static void *helper_main(void *argument) {
  thread_pool *pool = argument;
  uint64_t seen = 0;
  for (bool stopping = false; !stopping;) {
    spin_until_changed(&pool->offers, seen);
    monitor_lock(&pool->monitor);
    while (pool->offers == seen) monitor_wait(&pool->monitor, NEVER);
    seen = pool->offers;
    stopping = pool->stopping;
    job *job = pool->offered;
    if (job && job->slots_taken < job->slots) help(pool, job);
    monitor_unlock(&pool->monitor);
  }
  return NULL;
}

/* False if the helpers are busy with another job. */
static bool offer(thread_pool *pool, job *job) {
  monitor_lock(&pool->monitor);
  bool accepted = pool->offered == NULL;
  if (accepted) {
    pool->offered = job;
    pool->offers++;
  }
  monitor_unlock(&pool->monitor);
  if (accepted) monitor_wake_all(&pool->monitor);
  return accepted;
}

/* Ends the offer, and waits for the ranges that helpers have claimed. */
static void withdraw(thread_pool *pool, job *job) {
  monitor_lock(&pool->monitor);
  pool->offered = NULL;
  monitor_unlock(&pool->monitor);
  for (;;) {
    uint64_t helpers = job->helpers;
    if (helpers == 0) return;
    if (!spin_until_changed(&job->helpers, helpers)) break;
  }
  monitor_lock(&pool->monitor);
  while (job->helpers > 0) monitor_wait(&pool->monitor, NEVER);
  monitor_unlock(&pool->monitor);
}

int pool_threads(const thread_pool *pool) { return pool->helper_count + 1; }

int pool_slots(const thread_pool *pool, work_split work) {
  if (work.count <= work.grain) return 1;
  int64_t ranges = (work.count + work.grain - 1) / work.grain;
  return ranges < pool_threads(pool) ? (int)ranges : pool_threads(pool);
}

void pool_run(thread_pool *pool, work_split work, range_function *run, void *context) {
  int slots = pool_slots(pool, work);
  if (slots == 1) {
    if (work.count > 0) run(context, 0, work.count, 0);
    return;
  }
  job job = {.work = work, .run = run, .context = context, .slots = slots, .slots_taken = 1};
  bool offered = false;
  do {
    if (!offered) offered = offer(pool, &job);
  } while (advance(&job, 0));
  if (offered) withdraw(pool, &job);
}

dsdk_status pool_create(const dsdk_host *host, int threads, thread_pool **pool, dsdk_sink *sink) {
  thread_pool *self = host_allocate(host, sizeof *self + (size_t)threads * sizeof(pthread_t));
  if (!self) return out_of_host_memory(sink);
  self->host = host;
  monitor_init(&self->monitor);
  for (; self->helper_count < threads - 1; self->helper_count++) {
    pthread_t *helper = &self->helpers[self->helper_count];
    dsdk_status status = thread_start(helper, "cpu-pool", helper_main, self, sink);
    if (status != DSDK_OK) {
      pool_destroy(self);
      return status;
    }
  }
  *pool = self;
  return DSDK_OK;
}

void pool_destroy(thread_pool *pool) {
  monitor_lock(&pool->monitor);
  pool->stopping = true;
  pool->offers++;
  monitor_wake_all(&pool->monitor);
  monitor_unlock(&pool->monitor);
  for (int i = 0; i < pool->helper_count; i++) pthread_join(pool->helpers[i], NULL);
  monitor_destroy(&pool->monitor);
  host_free(pool->host, pool);
}
