/* Exits with the plugin's count of CPUs, for a simulated machine that has 64 and whose files lie
 * in the working folder. */
#include <sched.h>
#include <stdio.h>
#include <string.h>

#define fopen(path, mode) fopen((path) + 1, mode)
#define sched_getaffinity(process, size, mask) (memset(mask, 0, size), memset(mask, 0xff, 8), 0)
#include "runtime/cpus.c"

int main(void) { return available_cpus(); }
