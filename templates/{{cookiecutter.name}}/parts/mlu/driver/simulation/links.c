#define _GNU_SOURCE
#include "driver/simulation/links.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "driver/simulation/queue.h"

#define MOST_LINKS (2 * SIM_LANES * MCL_MAX_RANKS)

static mlu_result await_any(const sim_links *links, struct pollfd *sockets, nfds_t count) {
  uint64_t milliseconds = links->timeout_ns / 1000000 + 1;
  int ready = poll(sockets, count, milliseconds < INT_MAX ? (int)milliseconds : -1);
  return ready == 0 ? MLU_PEER_TIMEOUT : MLU_SUCCESS;
}

/* ---- Transfers ----------------------------------------------------------------------------- */

static bool is_finished(const sim_transfer *t) { return t->done == sizeof t->label + t->bytes; }

/* Moves what the link takes, or has, now. */
static mlu_result advance(sim_transfer *t) {
  while (!is_finished(t)) {
    bool in_label = t->done < sizeof t->label;
    char *label = (char *)(t->sending ? &t->label : &t->seen);
    char *at = in_label ? label + t->done : t->data + (t->done - sizeof t->label);
    size_t left = sizeof t->label + (in_label ? 0 : t->bytes) - t->done;
    ssize_t moved = t->sending ? send(t->link, at, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                               : recv(t->link, at, left, MSG_DONTWAIT);
    if (moved <= 0) return moved < 0 && errno == EAGAIN ? MLU_SUCCESS : MLU_PEER_LOST;
    t->done += (uint64_t)moved;
    if (t->done == sizeof t->label && memcmp(label, &t->label, sizeof t->label) != 0) {
      return MLU_MISMATCH;
    }
  }
  return MLU_SUCCESS;
}

mlu_result sim_links_transfer(const sim_links *links, sim_transfer *transfers, size_t count) {
  for (;;) {
    struct pollfd stalled[MOST_LINKS];
    nfds_t stalled_count = 0;
    for (sim_transfer *t = transfers; t < transfers + count; t++) {
      bool is_next = true;
      for (nfds_t i = 0; i < stalled_count; i++) is_next &= stalled[i].fd != t->link;
      if (!is_next) continue;
      mlu_result result = advance(t);
      if (result != MLU_SUCCESS) return result;
      if (is_finished(t)) continue;
      stalled[stalled_count++] = (struct pollfd){t->link, t->sending ? POLLOUT : POLLIN, 0};
    }
    if (stalled_count == 0) return MLU_SUCCESS;
    if (await_any(links, stalled, stalled_count) != MLU_SUCCESS) return MLU_PEER_TIMEOUT;
  }
}

/* ---- Opening and closing ------------------------------------------------------------------- */

/* An abstract name, which is in no file system and goes with the process. */
static struct sockaddr_un address_of(const mcl_unique_id *id, uint32_t rank) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  char *end = address.sun_path + 1 + sprintf(address.sun_path + 1, "mcl-%u-", rank);
  for (size_t i = 0; i < sizeof id->bytes; i++) end += sprintf(end, "%02x", id->bytes[i]);
  return address;
}

static bool is_same_user(int link) {
  struct ucred peer;
  socklen_t size = sizeof peer;
  return getsockopt(link, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

static int new_socket(void) {
  return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
}

/* A link starts with the rank and the lane that it comes from. */
static mlu_result greet(const sim_links *links, int link, bool sending, uint8_t origin[2]) {
  if (!is_same_user(link)) return MLU_PEER_LOST;
  sim_transfer greeting = {.link = link, .sending = sending, .data = (char *)origin, .bytes = 2};
  return sim_links_transfer(links, &greeting, 1);
}

static mlu_result dial(sim_links *links, struct sockaddr_un to, uint8_t origin[2], int *link) {
  if ((*link = new_socket()) < 0) return MLU_NO_RESOURCES;
  for (uint64_t start = sim_nanoseconds(); connect(*link, (void *)&to, sizeof to) != 0;) {
    if (sim_nanoseconds() - start > links->timeout_ns) return MLU_PEER_TIMEOUT;
    usleep(2000);
  }
  return greet(links, *link, true, origin);
}

static mlu_result answer(sim_links *links, int listener) {
  int link;
  while ((link = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) < 0) {
    if (errno != EAGAIN) return MLU_NO_RESOURCES;
    mlu_result result = await_any(links, &(struct pollfd){listener, POLLIN, 0}, 1);
    if (result != MLU_SUCCESS) return result;
  }
  uint8_t origin[2] = {0};
  mlu_result result = greet(links, link, false, origin);
  int *place = &links->in[origin[0] % MCL_MAX_RANKS][origin[1] % SIM_LANES];
  if (result == MLU_SUCCESS && *place >= 0) result = MLU_MISMATCH;
  if (result == MLU_SUCCESS) {
    *place = link;
  } else {
    close(link);
  }
  return result;
}

/* A connection waits in its listener's backlog, so every rank can dial first and then answer. */
mlu_result sim_links_open(sim_links *links, const mcl_unique_id *id, uint32_t rank,
                          uint32_t rank_count, uint64_t timeout_ns) {
  memset(links, -1, sizeof *links);
  links->timeout_ns = timeout_ns;
  int listener = new_socket();
  if (listener < 0) return MLU_NO_RESOURCES;
  struct sockaddr_un own = address_of(id, rank);
  bool listens = bind(listener, (void *)&own, sizeof own) == 0 && listen(listener, MOST_LINKS) == 0;
  mlu_result result = listens ? MLU_SUCCESS : MLU_NO_RESOURCES;
  for (uint32_t i = 0; i < rank_count * SIM_LANES && result == MLU_SUCCESS; i++) {
    uint8_t peer = i / SIM_LANES, lane = i % SIM_LANES, origin[2] = {rank, lane};
    result = dial(links, address_of(id, peer), origin, &links->out[peer][lane]);
  }
  for (uint32_t i = 0; i < rank_count * SIM_LANES && result == MLU_SUCCESS; i++) {
    result = answer(links, listener);
  }
  close(listener);
  return result;
}

static void for_each_link(sim_links *links, int (*act)(int link)) {
  for (int peer = 0; peer < MCL_MAX_RANKS; peer++) {
    for (int lane = 0; lane < SIM_LANES; lane++) {
      if (links->out[peer][lane] >= 0) act(links->out[peer][lane]);
      if (links->in[peer][lane] >= 0) act(links->in[peer][lane]);
    }
  }
}

static int cut(int link) { return shutdown(link, SHUT_RDWR); }

void sim_links_cut(sim_links *links) { for_each_link(links, cut); }

void sim_links_close(sim_links *links) { for_each_link(links, close); }
