/* How many CPUs the process may keep busy. */
#ifndef RUNTIME_CPUS_H
#define RUNTIME_CPUS_H

/* Those in its affinity mask, but no more than the quota of its control group, or of any above it.
 * A quota is rounded up. */
int available_cpus(void);

#endif
