/* How many CPUs the process may keep busy. */
#pragma once

/* Those in its affinity mask, but no more than the quota of its control group, or of any above it.
 * A quota is rounded up. */
int available_cpus(void);
