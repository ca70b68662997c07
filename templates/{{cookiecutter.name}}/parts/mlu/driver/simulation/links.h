/* SIMULATED links between cards, played by Unix sockets. Only the simulation includes this. */
#ifndef SIMULATION_LINKS_H
#define SIMULATION_LINKS_H

#include <stdbool.h>

#include "driver/mcl.h"

/* Sends and receives have a lane of their own, so they never queue behind a collective. */
enum { SIM_COLLECTIVE_LANE, SIM_MESSAGE_LANE, SIM_LANES };

typedef struct {
  uint64_t timeout_ns;
  int out[MCL_MAX_RANKS][SIM_LANES], in[MCL_MAX_RANKS][SIM_LANES]; /* by peer, itself included */
} sim_links;

/* Close the links even if this fails. */
mlu_result sim_links_open(sim_links *links, const mcl_unique_id *id, uint32_t rank,
                          uint32_t rank_count, uint64_t timeout_ns);
/* Makes every transfer fail, at both ends. Any thread may call. */
void sim_links_cut(sim_links *links);
void sim_links_close(sim_links *links);

/* What the two ends of a transfer must agree on. It travels in front of the data. */
typedef struct {
  uint32_t kind, type, op, root;
  uint64_t bytes;
} sim_label;

typedef struct {
  int link;
  bool sending;
  char *data;
  uint64_t bytes;
  sim_label label, seen;
  uint64_t done; /* bytes, the label's included */
} sim_transfer;

/* Runs all the transfers at once, those of one link in their order. */
mlu_result sim_links_transfer(const sim_links *links, sim_transfer *transfers, size_t count);

#endif
