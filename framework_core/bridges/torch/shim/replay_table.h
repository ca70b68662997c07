/* Which calls have a replay, and which are worth recording. */
#include <mutex>
#include <unordered_map>

#include "shim.h"

namespace shim {
namespace {

/* A recording costs as much as this many calls. One that fails is tried again much later. */
constexpr int PATIENCE = 8, AFTER_FAILURE = -1024, MAX_SAVINGS = 32;
constexpr size_t MAX_CALLS = 8192;

struct Entry {
  int calls = 0;
  bool is_recent = false;
  std::shared_ptr<Replay> replay;
};

struct KeyHash : std::hash<std::string_view> {
  using is_transparent = void;
};
using Entries = std::unordered_map<std::string, Entry, KeyHash, std::equal_to<>>;

/* Never destroyed. No replay is released under the lock, because that takes the GIL. */
std::mutex &replays_lock = *new std::mutex;
Entries &replays = *new Entries;
/* For each op, the Python calls that its new replays have saved. They pay for recording its next
 * new calls at once, as when every layer of a decoder meets a new length for each token. */
auto &savings = *new std::unordered_map<int64_t, int>;

/* Keeps the replays that were used since the last time, as far as they fill half the room. */
Entries make_room() {
  Entries old = std::exchange(replays, {});
  for (auto &[key, entry] : old) {
    if (entry.is_recent && replays.size() < MAX_CALLS / 2) replays[key].replay = entry.replay;
  }
  return old;
}

}  // namespace

std::shared_ptr<Replay> find_replay(int64_t op, std::string_view key, bool *is_due) {
  Entries dropped;
  std::lock_guard held(replays_lock);
  auto found = replays.find(key);
  if (found == replays.end()) {
    if (replays.size() >= MAX_CALLS) dropped = make_room();
    found = replays.emplace(key, Entry()).first;
  }
  Entry &entry = found->second;
  entry.is_recent = entry.replay != nullptr;
  int &saved = savings[op];
  if (entry.calls < MAX_SAVINGS) entry.calls++;
  if (entry.is_recent && entry.calls < MAX_SAVINGS && saved < MAX_SAVINGS) saved++;
  bool is_paid = !entry.is_recent && entry.calls == 1 && saved >= PATIENCE;
  if (is_paid) saved -= PATIENCE;
  *is_due = is_paid || (!entry.is_recent && entry.calls >= PATIENCE);
  if (*is_due) entry.calls = AFTER_FAILURE;
  return entry.replay;
}

void set_replay(std::string_view key, std::shared_ptr<Replay> replay) {
  std::lock_guard held(replays_lock);
  if (auto found = replays.find(key); found != replays.end()) {
    found->second.calls = 0;
    found->second.replay.swap(replay);
  }
}

}  // namespace shim
