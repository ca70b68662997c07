#include "collectives/network.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "collectives/join.h"

#define EACH_PEER(peer)                                            \
  for (uint32_t peer = 0; peer < self->shared->rank_count; peer++) \
    if (peer != self->shared->rank)

void network_init(network *self, segment *shared, uint64_t *progress) {
  self->shared = shared;
  self->progress = progress;
  EACH_PEER(peer) {
    for (lane which = 0; which < LANE_COUNT; which++) self->to[peer][which].socket = -1;
  }
}

void network_close(network *self) {
  EACH_PEER(peer) {
    for (lane which = 0; which < LANE_COUNT; which++) {
      int socket = self->to[peer][which].socket;
      if (socket < 0) continue;
      shutdown(socket, SHUT_WR); /* a forked child may hold it too */
      close(socket);
    }
  }
}

/* ---- Alarms -------------------------------------------------------------------------------- */

/* An alarm is the only thing on its lane, and fits one packet, so it leaves and arrives whole. */
void network_raise_alarm(network *self) {
  if (atomic_exchange(&self->alarmed, true)) return;
  const char *text = segment_failure(self->shared);
  EACH_PEER(peer) send(self->to[peer][LANE_ALARM].socket, text, strlen(text), MSG_NOSIGNAL);
}

static void hear_alarms(network *self) {
  EACH_PEER(peer) {
    connection *line = &self->to[peer][LANE_ALARM];
    char text[FAILURE_BYTES];
    ssize_t length = recv(line->socket, text, sizeof text, 0);
    if (length > 0) segment_fail(self->shared, "%.*s", (int)length, text);
    /* A rank may leave once it has done its share, so the end of this lane is no failure. */
    line->has_ended |= length >= 0 || errno != EAGAIN;
  }
}

void network_nap(network *self, deadline limit) {
  struct pollfd sockets[MAX_RANKS * LANE_COUNT];
  nfds_t count = 0;
  EACH_PEER(peer) {
    connection *lines = self->to[peer];
    lines[LANE_ALARM].stalled = lines[LANE_ALARM].has_ended ? 0 : POLLIN;
    for (lane which = 0; which < LANE_COUNT; which++) {
      sockets[count++] = (struct pollfd){.fd = lines[which].stalled ? lines[which].socket : -1,
                                         .events = lines[which].stalled};
      lines[which].stalled = 0;
    }
  }
  await_any(sockets, count, limit);
  bool is_alarm = false;
  for (nfds_t i = LANE_ALARM; i < count; i += LANE_COUNT) is_alarm |= sockets[i].revents != 0;
  if (is_alarm) hear_alarms(self);
}

/* ---- Frames -------------------------------------------------------------------------------- */

/* Moves the bytes of `spans`, which it changes, from `*done` on. True once all have moved. */
static bool transfer(network *self, uint32_t rank, connection *line, const call *work, short way,
                     struct iovec *spans, size_t count) {
  uint64_t *done = way == POLLOUT ? &line->sent : &line->received;
  for (uint64_t skip = *done;;) {
    for (; count && skip >= spans->iov_len; count--) skip -= spans++->iov_len;
    if (!count) return true;
    *spans = (struct iovec){(char *)spans->iov_base + skip, spans->iov_len - skip};
    struct msghdr message = {.msg_iov = spans, .msg_iovlen = count};
    ssize_t moved = way == POLLOUT ? sendmsg(line->socket, &message, MSG_NOSIGNAL)
                                   : recvmsg(line->socket, &message, 0);
    if (moved < 0 && errno == EAGAIN) {
      line->stalled |= way;
      return false;
    }
    if (moved <= 0) {
      hear_alarms(self); /* a rank that has left after a failure has said why */
      segment_miss(self->shared, work, rank);
      return false;
    }
    *done += skip = (uint64_t)moved;
    ++*self->progress;
  }
}

bool network_put(network *self, uint32_t rank, lane which, const call *work, frame bytes) {
  connection *line = &self->to[rank][which];
  struct iovec spans[] = {{(void *)&work->is, sizeof work->is}, bytes.spans[0], bytes.spans[1]};
  if (!transfer(self, rank, line, work, POLLOUT, spans, 3)) return false;
  line->sent = 0;
  return true;
}

bool network_get(network *self, uint32_t rank, lane which, const call *work, frame bytes) {
  connection *line = &self->to[rank][which];
  struct iovec head = {&line->theirs, sizeof line->theirs};
  struct iovec spans[] = {head, bytes.spans[0], bytes.spans[1]};
  if (!transfer(self, rank, line, work, POLLIN, &head, 1)) return false;
  if (!signature_is_valid(&line->theirs, self->shared->rank_count)) {
    segment_fail(self->shared, "rank %u has sent what is no call", self->shared->names[rank]);
    return false;
  }
  if (!call_matches(work, &line->theirs)) {
    segment_disagree(self->shared, work, rank, &line->theirs);
    return false;
  }
  if (!transfer(self, rank, line, work, POLLIN, spans, 3)) return false;
  line->received = 0;
  return true;
}
