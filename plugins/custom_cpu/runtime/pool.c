#include "runtime/pool.h"

#include <sched.h>

#include "runtime/cpus.h"
#include "runtime/host.h"
#include "runtime/thread.h"

#define MOST_SHARES 32

/* Consecutive items that one thread starts on. It thus walks straight through memory, and often
 * meets what it wrote in the last op. A thread that has finished its share joins the next. */
typedef struct {
  _Alignas(CACHE_LINE) _Atomic int64_t next; /* the first item that nobody has claimed */
  int64_t end;
} share;

/* One call of pool_run. It lives on the caller's stack. */
typedef struct {
  int64_t grain;
  range_function *run;
  void *context;
  int slots, share_count;
  int cpu;                  /* on which the caller started */
  int slots_taken;          /* under the pool's lock */
  _Atomic uint64_t helpers; /* threads that use the job; written under the pool's lock */
  share *shares;
} job;

struct thread_pool {
  const dsdk_host *host;
  monitor monitor;
  job *offered;            /* one at a time, because one job can occupy every thread */
  _Atomic uint64_t offers; /* changes when there is news for the helpers; written under the lock */
  bool stopping, has_spare_cpus;
  int helper_count;
  pthread_t helpers[];
};

/* Claims and runs one range. False if none is left. `*emptied` counts the shares that this thread
 * has seen the end of. */
static bool advance(job *job, int slot, int *emptied) {
  for (; *emptied < job->share_count; ++*emptied) {
    share *from = &job->shares[(slot + *emptied) % job->share_count];
    int64_t begin = atomic_fetch_add(&from->next, job->grain), left = from->end - begin;
    if (left <= 0) continue;
    job->run(job->context, begin, begin + (left < job->grain ? left : job->grain), slot);
    return true;
  }
  return false;
}

/* The pool is locked on entry and on return. */
static void help(thread_pool *pool, job *job) {
  int slot = job->slots_taken++;
  job->helpers++;
  monitor_unlock(&pool->monitor);
  /* The scheduler often wakes a helper beside its caller, and can be slow to part them. */
  if (pool->has_spare_cpus) thread_leave_cpu(job->cpu);
  for (int emptied = 0; advance(job, slot, &emptied);) continue;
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

/* Apart from pool_run, so that small work does not pay for this frame. */
__attribute__((noinline)) static void run_shared(thread_pool *pool, work_split work,
                                                 range_function *run, void *context, int slots) {
  share shares[MOST_SHARES];
  int count = slots < MOST_SHARES ? slots : MOST_SHARES;
  int64_t ranges = (work.count + work.grain - 1) / work.grain;
  for (int i = 0; i < count; i++) {
    atomic_init(&shares[i].next, i > 0 ? shares[i - 1].end : 0);
    shares[i].end =
        i + 1 < count ? (ranges * (i + 1) + count - 1) / count * work.grain : work.count;
  }
  job job = {.grain = work.grain,
             .run = run,
             .context = context,
             .slots = slots,
             .share_count = count,
             .cpu = sched_getcpu(),
             .slots_taken = 1,
             .shares = shares};
  bool offered = false;
  int emptied = 0;
  do {
    if (!offered) offered = offer(pool, &job);
  } while (advance(&job, 0, &emptied));
  if (offered) withdraw(pool, &job);
}

void pool_run(thread_pool *pool, work_split work, range_function *run, void *context) {
  int slots = pool_slots(pool, work);
  if (slots > 1) {
    run_shared(pool, work, run, context, slots);
  } else if (work.count > 0) {
    run(context, 0, work.count, 0);
  }
}

dsdk_status pool_create(const dsdk_host *host, int threads, thread_pool **pool, dsdk_sink *sink) {
  thread_pool *self = host_allocate(host, sizeof *self + (size_t)threads * sizeof(pthread_t));
  if (!self) return out_of_host_memory(sink);
  self->host = host;
  self->has_spare_cpus = threads <= available_cpus();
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
