#include "runtime/cpus.h"

#include <limits.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define UNLIMITED INT_MAX

/* Reads up to two numbers. Returns how many there were. */
static int read_numbers(const char *folder, const char *name, long *first, long *second) {
  char path[2 * PATH_MAX];
  if (snprintf(path, sizeof path, "%s/%s", folder, name) >= (int)sizeof path) return 0;
  FILE *file = fopen(path, "re");
  if (!file) return 0;
  int count = fscanf(file, "%ld %ld", first, second);
  fclose(file);
  return count;
}

/* Version 2 has one file, which starts with "max" if there is no quota. Version 1 has two. */
static long quota_of(const char *group) {
  long quota = 0, period = 0, unused;
  if (read_numbers(group, "cpu.max", &quota, &period) != 2) {
    read_numbers(group, "cpu.cfs_quota_us", &quota, &unused);
    read_numbers(group, "cpu.cfs_period_us", &period, &unused);
  }
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : UNLIMITED;
}

/* The least quota from `group` up to the root. A container often has its own group mounted as the
 * root, so the folders on the way need not exist. */
static long least_quota(const char *root, const char *group) {
  char folder[PATH_MAX];
  if (snprintf(folder, sizeof folder, "%s%s", root, group) >= (int)sizeof folder) return UNLIMITED;
  long least = UNLIMITED;
  for (char *end = folder + strlen(folder); end >= folder + strlen(root);
       end = strrchr(folder, '/')) {
    *end = '\0';
    long quota = quota_of(folder);
    if (quota < least) least = quota;
  }
  return least;
}

static bool controls_cpu(char *controllers) {
  for (char *name; (name = strsep(&controllers, ","));) {
    if (strcmp(name, "cpu") == 0) return true;
  }
  return false;
}

static long cgroup_quota(void) {
  FILE *file = fopen("/proc/self/cgroup", "re");
  if (!file) return UNLIMITED;
  long least = UNLIMITED;
  for (char line[PATH_MAX]; fgets(line, sizeof line, file);) { /* NUMBER:CONTROLLERS:GROUP */
    char *group = line;
    line[strcspn(line, "\n")] = '\0';
    strsep(&group, ":");
    char *controllers = strsep(&group, ":");
    if (!group) continue;
    bool is_unified = *controllers == '\0';
    if (!is_unified && !controls_cpu(controllers)) continue;
    long quota = least_quota(is_unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu", group);
    if (quota < least) least = quota;
  }
  fclose(file);
  return least;
}

int available_cpus(void) {
  cpu_set_t masks[8]; /* the call fails if the machine has more CPUs than fit */
  long cpus = sched_getaffinity(0, sizeof masks, masks) == 0 ? CPU_COUNT_S(sizeof masks, masks)
                                                             : sysconf(_SC_NPROCESSORS_ONLN);
  long quota = cgroup_quota();
  return (int)(cpus < 1 ? 1 : quota < cpus ? quota : cpus);
}
