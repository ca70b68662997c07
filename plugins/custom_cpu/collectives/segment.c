#include "collectives/segment.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* A board's slot stays in the second-level cache while it is written and read. With many ranks
 * slots shrink, so that all boards, and all channels, keep within the budget. */
#define BOARD_BYTES (256 << 10)
#define CHANNEL_BYTES (64 << 10)
#define BUDGET (8 << 20)
/* Between machines every round waits for the network, so there are fewer and larger ones. */
#define REMOTE_BYTES (4 << 20)
#define REMOTE_BUDGET (64 << 20)

typedef struct {
  _Alignas(CACHE_LINE) _Atomic uint32_t bell; /* the number of a nap, or 0 once it is rung */
  _Atomic uint32_t napping;                   /* that number, once the rank has looked again */
  pid_t process;
  char failure[FAILURE_BYTES];
} seat;

struct header {
  _Atomic uint32_t failed; /* 0, or one more than the rank whose `failure` says why */
  seat seats[];
};

/* ---- The layout ---------------------------------------------------------------------------- */

static uint64_t slot_bytes(uint64_t most, uint64_t slots, uint64_t budget) {
  while (most * slots > budget) most /= 2;
  return most;
}

static uint64_t channel_pitch(const segment *self) {
  return CACHE_LINE + CHANNEL_SLOTS * (sizeof(slot) + self->channel_bytes);
}

void segment_init(segment *self, const dsdk_membership *membership) {
  uint32_t count = membership->rank_count;
  bool is_private = membership->machine_count > 1;
  uint64_t pairs = is_private ? 0 : (uint64_t)count * (count - 1);
  *self = (segment){.rank = membership->rank,
                    .rank_count = count,
                    .board_bytes = is_private ? slot_bytes(REMOTE_BYTES, 2 * count, REMOTE_BUDGET)
                                              : slot_bytes(BOARD_BYTES, 2 * count, BUDGET),
                    .channel_bytes = slot_bytes(CHANNEL_BYTES, CHANNEL_SLOTS * pairs, BUDGET),
                    .boards = sizeof(struct header) + count * sizeof(seat),
                    .file = -1};
  for (uint32_t rank = 0; rank < count; rank++) {
    self->names[rank] = membership->job_ranks ? membership->job_ranks[rank] : rank;
  }
  self->channels = self->boards + 2 * count * (sizeof(slot) + self->board_bytes);
  self->bytes = self->channels + pairs * channel_pitch(self);
  pthread_mutex_init(&self->failing, NULL);
}

slot *board_slot(const segment *self, uint32_t rank, uint64_t number) {
  uint64_t place = (2 * rank + number % 2) * (sizeof(slot) + self->board_bytes);
  return (slot *)((char *)self->header + self->boards + place);
}

static char *channel(const segment *self, uint32_t from, uint32_t to) {
  uint64_t pair = from * (self->rank_count - 1) + to - (to > from);
  return (char *)self->header + self->channels + pair * channel_pitch(self);
}

slot *channel_slot(const segment *self, uint32_t from, uint32_t to, uint64_t number) {
  uint64_t place = number % CHANNEL_SLOTS * (sizeof(slot) + self->channel_bytes);
  return (slot *)(channel(self, from, to) + CACHE_LINE + place);
}

_Atomic uint64_t *channel_taken(const segment *self, uint32_t from, uint32_t to) {
  return (_Atomic uint64_t *)channel(self, from, to);
}

/* ---- The file ------------------------------------------------------------------------------ */

static dsdk_status refuse(const segment *self, const char *verb, dsdk_sink *sink) {
  bool is_full = errno == ENOMEM || errno == ENOSPC || errno == EFBIG;
  return dsdk_fail(sink, is_full ? DSDK_OUT_OF_MEMORY : DSDK_FAILED,
                   "rank %u cannot %s %" PRIu64 " bytes of shared memory: %s", self->rank, verb,
                   self->bytes, strerror(errno));
}

dsdk_status segment_create_file(segment *self, dsdk_sink *sink) {
  self->file = memfd_create("custom_cpu", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (self->file < 0 || fchmod(self->file, S_IRUSR | S_IWUSR) != 0) {
    return refuse(self, "create", sink);
  }
  /* With every page allocated now, and the size sealed, no later access can raise SIGBUS. */
  while (fallocate(self->file, 0, 0, (off_t)self->bytes) != 0) {
    if (errno != EINTR) return refuse(self, "allocate", sink);
  }
  if (fcntl(self->file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return refuse(self, "seal", sink);
  }
  return DSDK_OK;
}

/* Each rank locks one byte of the file. The kernel drops the lock when the process ends, and a
 * forked child does not inherit it. */
static struct flock lock_of(uint32_t rank) {
  return (struct flock){.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

dsdk_status segment_attach(segment *self, dsdk_sink *sink) {
  if (lseek(self->file, 0, SEEK_END) != (off_t)self->bytes) {
    return dsdk_fail(sink, DSDK_FAILED, "ranks 0 and %u have different builds of the plugin",
                     self->rank);
  }
  struct flock lock = lock_of(self->rank);
  if (fcntl(self->file, F_SETLK, &lock) != 0) {
    if (errno != EAGAIN && errno != EACCES) return refuse(self, "lock", sink);
    return dsdk_fail(sink, DSDK_FAILED, "two processes joined as rank %u", self->rank);
  }
  void *mapping =
      mmap(NULL, self->bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, self->file, 0);
  if (mapping == MAP_FAILED) return refuse(self, "map", sink);
  self->header = mapping;
  self->header->seats[self->rank].process = getpid();
  return DSDK_OK;
}

dsdk_status segment_map_privately(segment *self, dsdk_sink *sink) {
  void *mapping =
      mmap(NULL, self->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return out_of_host_memory(sink);
  self->header = mapping;
  return DSDK_OK;
}

void segment_destroy(segment *self) {
  if (self->header) munmap(self->header, self->bytes);
  if (self->file >= 0) close(self->file);
  pthread_mutex_destroy(&self->failing);
}

rank_set segment_departed(const segment *self, rank_set ranks) {
  const seat *seats = self->header->seats;
  rank_set departed = 0;
  for (; ranks; ranks &= ranks - 1) {
    uint32_t rank = first_of(ranks);
    if (seats[rank].process == seats[self->rank].process) continue; /* its own locks are unseen */
    struct flock lock = lock_of(rank);
    if (fcntl(self->file, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK) departed |= only(rank);
  }
  return departed;
}

/* ---- Bells --------------------------------------------------------------------------------- */

void segment_arm(segment *self) {
  if (++self->naps == 0) self->naps = 1;
  self->header->seats[self->rank].bell = self->naps;
}

void segment_disarm(segment *self) { self->header->seats[self->rank].bell = 0; }

bool segment_nap(segment *self, uint64_t ns) {
  seat *mine = &self->header->seats[self->rank];
  mine->napping = self->naps;
  struct timespec time = timespec_of(ns);
  syscall(SYS_futex, &mine->bell, FUTEX_WAIT, self->naps, &time, NULL, 0);
  return mine->bell == 0;
}

void segment_ring(const segment *self, rank_set ranks) {
  for (; ranks; ranks &= ranks - 1) {
    _Atomic uint32_t *bell = &self->header->seats[first_of(ranks)].bell;
    if (*bell && atomic_exchange(bell, 0)) syscall(SYS_futex, bell, FUTEX_WAKE, 1, NULL, NULL, 0);
  }
}

/* If no nap has ended by the second look, then all ranks napped at once between the two. */
bool segment_is_deadlocked(const segment *self) {
  const seat *seats = self->header->seats;
  uint32_t naps[MAX_RANKS];
  for (uint32_t rank = 0; rank < self->rank_count; rank++) naps[rank] = seats[rank].napping;
  for (uint32_t rank = 0; rank < self->rank_count; rank++) {
    if (naps[rank] == 0 || seats[rank].bell != naps[rank]) return false;
  }
  return true;
}

/* ---- Failure ------------------------------------------------------------------------------- */

void segment_fail(segment *self, const char *format, ...) {
  struct header *header = self->header;
  pthread_mutex_lock(&self->failing);
  if (!header->failed) {
    seat *mine = &header->seats[self->rank];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(mine->failure, sizeof mine->failure, format, arguments);
    va_end(arguments);
    atomic_compare_exchange_strong(&header->failed, &(uint32_t){0}, self->rank + 1);
  }
  pthread_mutex_unlock(&self->failing);
  segment_ring(self, all_of(self->rank_count));
}

void segment_disagree(segment *self, const call *work, uint32_t rank, const signature *theirs) {
  const uint32_t *names = self->names;
  segment_fail(self, "the ranks disagree: rank %u called %s, and rank %u %s", names[self->rank],
               describe(&work->is, names).text, names[rank], describe(theirs, names).text);
}

void segment_miss(segment *self, const call *work, uint32_t rank) {
  segment_fail(self, "rank %u has died or left, and rank %u waits in %s", self->names[rank],
               self->names[self->rank], describe(&work->is, self->names).text);
}

const char *segment_failure(const segment *self) {
  uint32_t failed = self->header->failed;
  return failed ? self->header->seats[failed - 1].failure : NULL;
}
