#include "driver/simulation/queue.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SECOND UINT64_C(1000000000)

typedef struct sim_command {
  struct sim_command *next;
  void (*run)(const void *);
  max_align_t arguments[];
} sim_command;

uint64_t sim_nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

void sim_counter_init(sim_counter *counter) {
  pthread_condattr_t monotonic;
  pthread_condattr_init(&monotonic);
  pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
  pthread_cond_init(&counter->risen, &monotonic);
  pthread_condattr_destroy(&monotonic);
  pthread_mutex_init(&counter->lock, NULL);
  counter->value = 0;
}

void sim_counter_destroy(sim_counter *counter) {
  pthread_cond_destroy(&counter->risen);
  pthread_mutex_destroy(&counter->lock);
}

void sim_counter_raise(sim_counter *counter) {
  pthread_mutex_lock(&counter->lock);
  counter->value++;
  pthread_cond_broadcast(&counter->risen);
  pthread_mutex_unlock(&counter->lock);
}

bool sim_counter_wait(sim_counter *counter, uint64_t value, uint64_t timeout_ns) {
  if (counter->value >= value || timeout_ns == 0) return counter->value >= value;
  uint64_t end = sim_nanoseconds() + timeout_ns % SECOND;
  struct timespec deadline = {.tv_sec = (time_t)(end / SECOND + timeout_ns / SECOND),
                              .tv_nsec = (long)(end % SECOND)};
  pthread_mutex_lock(&counter->lock);
  bool expired = false;
  while (counter->value < value && !expired) {
    expired = pthread_cond_timedwait(&counter->risen, &counter->lock, &deadline) != 0;
  }
  pthread_mutex_unlock(&counter->lock);
  return counter->value >= value;
}

/* A count with no command behind it tells the thread to end. */
static void *serve(void *argument) {
  sim_queue *queue = argument;
  for (;;) {
    sim_counter_wait(&queue->queued, queue->finished.value + 1, UINT64_MAX);
    pthread_mutex_lock(&queue->queued.lock);
    sim_command *command = queue->first;
    if (command && !(queue->first = command->next)) queue->end = &queue->first;
    pthread_mutex_unlock(&queue->queued.lock);
    if (!command) return NULL;
    command->run(command->arguments);
    free(command);
    sim_counter_raise(&queue->finished);
  }
}

bool sim_queue_start(sim_queue *queue) {
  sim_counter_init(&queue->queued);
  sim_counter_init(&queue->finished);
  queue->first = NULL;
  queue->end = &queue->first;
  return pthread_create(&queue->thread, NULL, serve, queue) == 0;
}

void sim_queue_stop(sim_queue *queue) {
  sim_counter_raise(&queue->queued);
  pthread_join(queue->thread, NULL);
  sim_counter_destroy(&queue->queued);
  sim_counter_destroy(&queue->finished);
}

bool sim_queue_submit(sim_queue *queue, void (*run)(const void *), const void *arguments,
                      size_t size) {
  sim_command *command = malloc(sizeof *command + size);
  if (!command) return false;
  command->next = NULL;
  command->run = run;
  memcpy(command->arguments, arguments, size);
  pthread_mutex_lock(&queue->queued.lock);
  *queue->end = command;
  queue->end = &command->next;
  queue->queued.value++;
  pthread_cond_broadcast(&queue->queued.risen);
  pthread_mutex_unlock(&queue->queued.lock);
  return true;
}
