/* Rank 0 listens on an abstract Unix socket, whose name is from the unique id. Such a name is in no
 * file system, and goes with the process. Three notes pass over each connection: rank 0 hands over
 * the file, the guest says whether it has attached, and rank 0 says whether all have. */
#include "collectives/join.h"

#include <errno.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define MILLISECOND 1000000
#define GRACE_NS (1000 * MILLISECOND) /* for news of a failure to reach the other ranks */
#define SOCKET_FLAGS (SOCK_CLOEXEC | SOCK_NONBLOCK)

typedef struct {
  dsdk_status status;
  uint32_t rank, rank_count;
  char text[200];
} note;

typedef union {
  struct cmsghdr header;
  char bytes[CMSG_SPACE(sizeof(int))];
} enclosure;

typedef struct {
  struct sockaddr_un name;
  socklen_t length;
} address;

dsdk_status join_create_id(dsdk_device *device, void *unique_id, dsdk_sink *sink) {
  (void)device;
  if (getrandom(unique_id, sizeof(communicator_id), 0) == sizeof(communicator_id)) return DSDK_OK;
  return dsdk_fail(sink, DSDK_FAILED, "cannot draw a unique id: %s", strerror(errno));
}

/* ---- Sockets ------------------------------------------------------------------------------- */

static address address_of(const communicator_id *id) {
  address result = {.name.sun_family = AF_UNIX};
  char *end = stpcpy(result.name.sun_path + 1, "custom_cpu-");
  for (size_t i = 0; i < sizeof id->name; i++) end += sprintf(end, "%02x", id->name[i]);
  result.length = (socklen_t)(end - (char *)&result.name);
  return result;
}

/* An abstract socket has no permissions, so each end checks the other. */
static bool is_same_user(int connection) {
  struct ucred peer;
  socklen_t length = sizeof peer;
  return getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == geteuid();
}

bool await_any(struct pollfd *sockets, nfds_t count, deadline limit) {
  for (;;) {
    uint64_t now = monotonic_ns();
    struct timespec left = timespec_of(limit > now ? limit - now : 0);
    int ready = ppoll(sockets, count, &left, NULL);
    if (ready >= 0 || errno != EINTR) return ready > 0;
  }
}

/* `file` may be -1. A note that cannot be sent shows as the lack of an answer. */
static void send_note(int connection, note *contents, int file) {
  enclosure control = {.bytes = {0}};
  struct msghdr message = {.msg_iov = &(struct iovec){contents, sizeof *contents}, .msg_iovlen = 1};
  if (file >= 0) {
    message.msg_control = &control;
    message.msg_controllen = sizeof control;
    control.header = (struct cmsghdr){
        .cmsg_len = CMSG_LEN(sizeof file), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(CMSG_DATA(CMSG_FIRSTHDR(&message)), &file, sizeof file);
  }
  sendmsg(connection, &message, MSG_NOSIGNAL);
}

/* Returns the note's status, or a failure if none came. `file` is NULL where none is expected. */
static dsdk_status receive_note(int connection, const char *sender, deadline limit, note *contents,
                                int *file, dsdk_sink *sink) {
  if (!await_any(&(struct pollfd){.fd = connection, .events = POLLIN}, 1, limit)) {
    return dsdk_fail(sink, DSDK_FAILED, "%s did not finish joining within the time-out", sender);
  }
  enclosure control;
  struct msghdr message = {.msg_iov = &(struct iovec){contents, sizeof *contents},
                           .msg_iovlen = 1,
                           .msg_control = &control,
                           .msg_controllen = file ? sizeof control : 0};
  if (recvmsg(connection, &message, MSG_CMSG_CLOEXEC) != sizeof *contents) {
    return dsdk_fail(sink, DSDK_FAILED, "%s ended while the ranks were joining", sender);
  }
  if (file && CMSG_FIRSTHDR(&message)) {
    memcpy(file, CMSG_DATA(CMSG_FIRSTHDR(&message)), sizeof *file);
  }
  if (contents->status == DSDK_OK) return DSDK_OK;
  return dsdk_fail(sink, contents->status, "%.*s", (int)sizeof contents->text, contents->text);
}

static void report(int connection, const segment *shared, dsdk_status status, const dsdk_sink *sink,
                   int file) {
  note contents = {.status = status, .rank = shared->rank, .rank_count = shared->rank_count};
  if (status != DSDK_OK) snprintf(contents.text, sizeof contents.text, "%s", sink->text);
  send_note(connection, &contents, file);
}

/* ---- Rank 0 -------------------------------------------------------------------------------- */

/* The listener, and then the guests in the order of their arrival. */
typedef struct {
  struct pollfd sockets[MAX_RANKS];
  uint32_t ranks[MAX_RANKS];
  uint32_t count;
  rank_set missing;
} reception;

/* The connection of one more guest, or -1. */
static int admit(reception *hall) {
  int connection = accept4(hall->sockets[0].fd, NULL, NULL, SOCKET_FLAGS);
  if (connection < 0) return -1;
  if (!is_same_user(connection)) {
    close(connection);
    errno = EAGAIN;
    return -1;
  }
  hall->sockets[hall->count++] = (struct pollfd){.fd = connection, .events = POLLIN};
  return connection;
}

static dsdk_status seat_guests(reception *hall, segment *shared, deadline limit, dsdk_sink *sink) {
  while (hall->count < shared->rank_count) {
    if (!await_any(hall->sockets, hall->count, limit)) {
      return dsdk_fail(sink, DSDK_FAILED, "rank %u did not join within the time-out",
                       first_of(hall->missing));
    }
    for (uint32_t i = 1; i < hall->count; i++) {
      if (!hall->sockets[i].revents) continue;
      return dsdk_fail(sink, DSDK_FAILED, "rank %u ended while the ranks were joining",
                       hall->ranks[i]);
    }
    int connection = admit(hall);
    if (connection < 0) {
      if (errno == EAGAIN || errno == EINTR || errno == ECONNABORTED) continue;
      return dsdk_fail(sink, DSDK_FAILED, "rank 0 cannot accept a rank: %s", strerror(errno));
    }
    report(connection, shared, DSDK_OK, sink, shared->file);
    note answer;
    dsdk_status status = receive_note(connection, "a rank", limit, &answer, NULL, sink);
    if (status != DSDK_OK) return status;
    hall->ranks[hall->count - 1] = answer.rank;
    hall->missing &= ~only(answer.rank % MAX_RANKS);
  }
  return DSDK_OK;
}

static dsdk_status host_ranks(segment *shared, int listener, const address *place, deadline limit,
                              dsdk_sink *sink) {
  if (bind(listener, (const struct sockaddr *)&place->name, place->length) != 0 ||
      listen(listener, MAX_RANKS) != 0) {
    return dsdk_fail(sink, DSDK_FAILED, "rank 0 cannot listen for the other ranks: %s",
                     strerror(errno));
  }
  reception hall = {.sockets = {{.fd = listener, .events = POLLIN}},
                    .count = 1,
                    .missing = all_of(shared->rank_count) & ~only(0)};
  dsdk_status status = segment_create_file(shared, sink);
  if (status == DSDK_OK) status = segment_attach(shared, sink);
  if (status == DSDK_OK) status = seat_guests(&hall, shared, limit, sink);

  /* After a failure, ranks that are about to arrive need not wait for their time-out. */
  deadline grace = deadline_after(GRACE_NS);
  if (grace < limit) limit = grace;
  while (hall.count < shared->rank_count && await_any(hall.sockets, 1, limit)) {
    if (admit(&hall) < 0) break;
  }
  for (uint32_t i = 1; i < hall.count; i++) {
    report(hall.sockets[i].fd, shared, status, sink, -1);
    close(hall.sockets[i].fd);
  }
  return status;
}

/* ---- The other ranks ----------------------------------------------------------------------- */

static dsdk_status reach_host(int connection, const address *place, deadline limit,
                              dsdk_sink *sink) {
  for (uint64_t pause = MILLISECOND / 4;; pause += pause < 16 * MILLISECOND ? pause : 0) {
    if (connect(connection, (const struct sockaddr *)&place->name, place->length) == 0) break;
    if (errno != ECONNREFUSED && errno != EAGAIN && errno != EINTR) {
      return dsdk_fail(sink, DSDK_FAILED, "cannot connect to rank 0: %s", strerror(errno));
    }
    if (monotonic_ns() >= limit) {
      return dsdk_fail(sink, DSDK_FAILED,
                       "rank 0 did not join within the time-out, or is in another container");
    }
    struct timespec time = timespec_of(pause);
    nanosleep(&time, NULL);
  }
  if (is_same_user(connection)) return DSDK_OK;
  return dsdk_fail(sink, DSDK_FAILED, "rank 0 belongs to another user");
}

static dsdk_status visit_host(segment *shared, int connection, const address *place, deadline limit,
                              dsdk_sink *sink) {
  dsdk_status status = reach_host(connection, place, limit, sink);
  if (status != DSDK_OK) return status;
  /* Rank 0 knows who is missing, so it gets the time to say so. */
  if (limit < NEVER - GRACE_NS) limit += GRACE_NS;
  note welcome;
  status = receive_note(connection, "rank 0", limit, &welcome, &shared->file, sink);
  if (status != DSDK_OK) return status;

  if (welcome.rank_count != shared->rank_count) {
    status = dsdk_fail(sink, DSDK_FAILED, "the ranks disagree: rank 0 counts %u ranks, rank %u %u",
                       welcome.rank_count, shared->rank, shared->rank_count);
  } else if (shared->file < 0) {
    status = dsdk_fail(sink, DSDK_FAILED, "rank %u has too many open files", shared->rank);
  } else {
    status = segment_attach(shared, sink);
  }
  report(connection, shared, status, sink, -1);
  if (status != DSDK_OK) return status;
  note verdict;
  return receive_note(connection, "rank 0", limit, &verdict, NULL, sink);
}

dsdk_status join(segment *shared, const communicator_id *id, uint64_t timeout_ns, dsdk_sink *sink) {
  int own = socket(AF_UNIX, SOCK_SEQPACKET | SOCKET_FLAGS, 0);
  if (own < 0) return dsdk_fail(sink, DSDK_FAILED, "cannot open a socket: %s", strerror(errno));
  address place = address_of(id);
  deadline limit = deadline_after(timeout_ns);
  dsdk_status status = shared->rank == 0 ? host_ranks(shared, own, &place, limit, sink)
                                         : visit_host(shared, own, &place, limit, sink);
  close(own);
  return status;
}
