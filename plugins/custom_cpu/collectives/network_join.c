/* Each rank but the last listens on the one address that the host has given it, at a port that the
 * system picks, and the host shares these. A rank calls those before it, and greets them with the
 * unique id's key. A caller without the key is sent nothing, and holds nobody up. */
#include "collectives/network_join.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include "collectives/join.h"

#define SOCKET_FLAGS (SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK)
#define MAX_CALLERS (MAX_RANKS * LANE_COUNT) /* who have yet to greet; the oldest makes room */

typedef struct {
  union {
    struct sockaddr any;
    struct sockaddr_in6 longest;
  } address;
  socklen_t length;
  int error; /* why the rank cannot listen, or 0 */
} endpoint;

typedef struct {
  uint8_t key[sizeof((communicator_id){0}.key)];
  uint32_t rank, lane;
} greeting;

static bool await_one(int socket, short events, deadline limit) {
  return await_any(&(struct pollfd){.fd = socket, .events = events}, 1, limit);
}

static void send_at_once(int socket) {
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

/* Returns the socket, or -1 with the reason in `own`. */
static int open_listener(const char *address, endpoint *own) {
  struct addrinfo *found, hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  own->error = EINVAL;
  if (getaddrinfo(address, NULL, &hints, &found) != 0) return -1;
  int listener = socket(found->ai_family, SOCKET_FLAGS, 0);
  own->length = sizeof own->address;
  bool works = listener >= 0 && bind(listener, found->ai_addr, found->ai_addrlen) == 0 &&
               listen(listener, MAX_CALLERS) == 0 &&
               getsockname(listener, &own->address.any, &own->length) == 0;
  own->error = works ? 0 : errno;
  freeaddrinfo(found);
  if (!works && listener >= 0) close(listener);
  return works ? listener : -1;
}

/* ---- Calling the earlier ranks ------------------------------------------------------------- */

/* Returns 0, or an errno. The system completes the connection before its rank accepts it. */
static int dial(connection *line, const endpoint *target, const greeting *hello, deadline limit) {
  if ((line->socket = socket(target->address.any.sa_family, SOCKET_FLAGS, 0)) < 0) return errno;
  if (connect(line->socket, &target->address.any, target->length) != 0 && errno != EINPROGRESS) {
    return errno;
  }
  if (!await_one(line->socket, POLLOUT, limit)) return ETIMEDOUT;
  send_at_once(line->socket);
  /* If the connection has failed, this says why. */
  return send(line->socket, hello, sizeof *hello, MSG_NOSIGNAL) < 0 ? errno : 0;
}

static dsdk_status call_ranks(network *self, const endpoint *endpoints, greeting hello,
                              deadline limit, dsdk_sink *sink) {
  const segment *shared = self->shared;
  for (uint32_t peer = 0; peer < shared->rank; peer++) {
    for (hello.lane = 0; hello.lane < LANE_COUNT; hello.lane++) {
      int error = dial(&self->to[peer][hello.lane], &endpoints[peer], &hello, limit);
      if (!error) continue;
      char host[NI_MAXHOST] = "";
      getnameinfo(&endpoints[peer].address.any, endpoints[peer].length, host, sizeof host, NULL, 0,
                  NI_NUMERICHOST);
      return dsdk_fail(sink, DSDK_FAILED, "rank %u cannot connect to rank %u at %s: %s",
                       shared->names[shared->rank], shared->names[peer], host, strerror(error));
    }
  }
  return DSDK_OK;
}

static dsdk_status await_welcomes(network *self, deadline limit, dsdk_sink *sink) {
  const segment *shared = self->shared;
  for (uint32_t peer = 0; peer < shared->rank; peer++) {
    for (lane which = 0; which < LANE_COUNT; which++) {
      int socket = self->to[peer][which].socket;
      if (await_one(socket, POLLIN, limit) && recv(socket, &(char){0}, 1, 0) == 1) continue;
      return dsdk_fail(sink, DSDK_FAILED,
                       "rank %u did not admit rank %u: it has ended, or has another unique id",
                       shared->names[peer], shared->names[shared->rank]);
    }
  }
  return DSDK_OK;
}

/* ---- Admitting the later ranks ------------------------------------------------------------- */

/* It takes as long wherever they differ. */
static bool has_key(const greeting *theirs, const greeting *ours) {
  volatile uint8_t difference = 0;
  for (size_t i = 0; i < sizeof ours->key; i++) difference |= theirs->key[i] ^ ours->key[i];
  return difference == 0;
}

/* Keeps or closes a socket that has spoken. A greeting fits one packet, so it arrives whole. */
static void judge(network *self, int socket, const greeting *ours) {
  greeting theirs;
  if (recv(socket, &theirs, sizeof theirs, 0) == sizeof theirs && has_key(&theirs, ours) &&
      theirs.rank > ours->rank && theirs.rank < self->shared->rank_count &&
      theirs.lane < LANE_COUNT && self->to[theirs.rank][theirs.lane].socket < 0) {
    self->to[theirs.rank][theirs.lane].socket = socket;
    send_at_once(socket);
    send(socket, &(char){1}, 1, MSG_NOSIGNAL);
  } else {
    close(socket);
  }
}

static rank_set missing_ranks(const network *self) {
  rank_set missing = 0;
  for (uint32_t peer = self->shared->rank + 1; peer < self->shared->rank_count; peer++) {
    for (lane which = 0; which < LANE_COUNT; which++) {
      if (self->to[peer][which].socket < 0) missing |= only(peer);
    }
  }
  return missing;
}

static dsdk_status admit_ranks(network *self, int listener, const greeting *ours, deadline limit,
                               dsdk_sink *sink) {
  const uint32_t *names = self->shared->names;
  struct pollfd sockets[1 + MAX_CALLERS] = {{.fd = listener, .events = POLLIN}};
  struct pollfd *callers = sockets + 1;
  nfds_t count = 0;
  dsdk_status status = DSDK_OK;
  for (rank_set missing; status == DSDK_OK && (missing = missing_ranks(self));) {
    if (!await_any(sockets, 1 + count, limit) || monotonic_ns() >= limit) {
      status =
          dsdk_fail(sink, DSDK_FAILED, "rank %u did not connect to rank %u within the time-out",
                    names[first_of(missing)], names[ours->rank]);
      break;
    }
    nfds_t kept = 0;
    for (nfds_t i = 0; i < count; i++) {
      if (callers[i].revents) {
        judge(self, callers[i].fd, ours);
      } else if (i == 0 && count == MAX_CALLERS) {
        close(callers[i].fd);
      } else {
        callers[kept++] = callers[i];
      }
    }
    count = kept;
    int socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (socket >= 0) {
      callers[count++] = (struct pollfd){.fd = socket, .events = POLLIN};
    } else if (errno == EMFILE || errno == ENFILE) {
      status = dsdk_fail(sink, DSDK_FAILED, "rank %u has too many open files", names[ours->rank]);
    }
  }
  while (count) close(callers[--count].fd);
  return status;
}

dsdk_status network_join(network *self, const dsdk_membership *membership, dsdk_sink *sink) {
  const segment *shared = self->shared;
  endpoint own = {0}, all[MAX_RANKS];
  bool is_last = shared->rank + 1 == shared->rank_count;
  int listener = is_last ? -1 : open_listener(membership->address, &own);
  dsdk_status status = membership->share(membership->share_context, &own, all, sizeof own, sink);
  for (uint32_t rank = 0; status == DSDK_OK && rank < shared->rank_count; rank++) {
    if (all[rank].length > sizeof own.address) all[rank].error = EINVAL;
    if (!all[rank].error) continue;
    status = dsdk_fail(sink, DSDK_FAILED, "rank %u cannot listen on its address: %s",
                       shared->names[rank], strerror(all[rank].error));
  }

  greeting hello = {.rank = shared->rank};
  memcpy(hello.key, ((const communicator_id *)membership->unique_id)->key, sizeof hello.key);
  deadline limit = deadline_after(membership->timeout_ns);
  if (status == DSDK_OK) status = call_ranks(self, all, hello, limit, sink);
  if (status == DSDK_OK) status = admit_ranks(self, listener, &hello, limit, sink);
  if (listener >= 0) close(listener);
  return status == DSDK_OK ? await_welcomes(self, limit, sink) : status;
}
