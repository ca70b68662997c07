/* A SIMULATED communication library, shaped like a vendor's. Replace it with the real one.
 *
 * Each rank is a process on this machine. A collective that fails is a fault of its queue, and
 * breaks the communicator for good. */
#ifndef MCL_H
#define MCL_H

#include "driver/mlu.h"

#define MCL_MAX_RANKS 16

typedef struct mcl_comm mcl_comm;
typedef struct {
  uint8_t bytes[16];
} mcl_unique_id;

typedef enum { MCL_UINT8, MCL_INT32, MCL_INT64, MCL_FLOAT32, MCL_FLOAT64 } mcl_type;
typedef enum { MCL_SUM, MCL_PROD, MCL_MIN, MCL_MAX } mcl_op;

mlu_result mcl_get_unique_id(mcl_unique_id *id);
/* Waits for the other ranks. `timeout_ns` bounds this and every later wait for one of them. */
mlu_result mcl_comm_init(mcl_comm **comm, const mcl_unique_id *id, uint32_t rank,
                         uint32_t rank_count, uint64_t timeout_ns);
/* Breaks the communicator, which ends every wait. Any thread may call. */
void mcl_comm_abort(mcl_comm *comm);
void mcl_comm_destroy(mcl_comm *comm);

/* The calls between these two become one command, in which all make progress together.
 * If one of them could not be recorded, mcl_group_end fails and queues nothing. */
void mcl_group_start(mcl_comm *comm);
mlu_result mcl_group_end(mcl_comm *comm, mlu_queue *queue, mlu_tag tag);

/* `count` and `bytes` measure one rank's part. An address that a rank does not need is ignored. */
void mcl_all_reduce(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t count, mcl_type type,
                    mcl_op op);
void mcl_reduce(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t count, mcl_type type,
                mcl_op op, uint32_t root);
void mcl_reduce_scatter(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t count,
                        mcl_type type, mcl_op op);
void mcl_broadcast(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t bytes, uint32_t root);
void mcl_all_gather(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t bytes);
void mcl_all_to_all(mcl_comm *comm, mlu_address src, mlu_address dst, uint64_t bytes);
void mcl_send(mcl_comm *comm, mlu_address src, uint64_t bytes, uint32_t peer);
void mcl_recv(mcl_comm *comm, mlu_address dst, uint64_t bytes, uint32_t peer);

#endif
