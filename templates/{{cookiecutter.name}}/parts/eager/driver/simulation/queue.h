/* A SIMULATED hardware queue, played by a thread. Only the simulation includes this. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A number that only rises, and that threads can wait for. */
typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t risen;
  _Atomic uint64_t value;
} sim_counter;

void sim_counter_init(sim_counter *counter);
void sim_counter_destroy(sim_counter *counter);
void sim_counter_raise(sim_counter *counter);
/* Whether the counter reached `value` in time. */
bool sim_counter_wait(sim_counter *counter, uint64_t value, uint64_t timeout_ns);

typedef struct {
  sim_counter queued, finished; /* of commands */
  struct sim_command *first, **end;
  pthread_t thread;
} sim_queue;

bool sim_queue_start(sim_queue *queue);
/* Finishes the commands, and then ends the thread. */
void sim_queue_stop(sim_queue *queue);
/* Queues `run`, with a copy of `arguments`. Any thread may call. */
bool sim_queue_submit(sim_queue *queue, void (*run)(const void *), const void *arguments,
                      size_t size);

uint64_t sim_nanoseconds(void);
