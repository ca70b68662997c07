/* The host's memory and streams, for the shims of other frameworks. This is private: a shim is
 * built against the installed copy, and is given the table's address.
 *
 * Those frameworks do arithmetic on device pointers. So each allocation gets a range of addresses
 * that can never be dereferenced, and any address in it stands for a handle and an offset.
 *
 * Any thread may call, with or without the GIL. A NULL stream is the thread's current one. */
#ifndef DSDK_BRIDGE_H
#define DSDK_BRIDGE_H

#include <stdbool.h>

#include "../include/device_sdk.h"

typedef struct host_device bridge_device; /* Device._address */
typedef struct host_stream bridge_stream;
typedef struct host_resource bridge_event;    /* NULL is an event that is complete */
typedef struct bridge_program bridge_program; /* from Recording.finish */

typedef struct bridge_memory {
  uint64_t allocated, peak_allocated, reserved; /* as in MemoryStats */
  uint64_t free_bytes, total_bytes;             /* both 0 if the plugin does not say */
} bridge_memory;

typedef struct bridge_table {
  /* Explains the last status of this thread that was not DSDK_OK. */
  const char *(*failure)(void);

  /* Zero bytes give NULL. Addresses are aligned to at least 512 bytes. */
  dsdk_status (*allocate)(bridge_device *device, uint64_t bytes, void **address);
  /* Queued work may still be using the memory. NULL is allowed. */
  void (*deallocate)(void *address);
  /* The device whose allocation has this address, or NULL. */
  bridge_device *(*device_of)(const void *address);

  /* `src` is read before this returns. */
  dsdk_status (*upload)(bridge_stream *stream, void *dst, const void *src, uint64_t bytes);
  /* Waits, and fails if the bytes depend on work that failed. */
  dsdk_status (*download)(bridge_stream *stream, void *dst, const void *src, uint64_t bytes);
  /* Between any two ranges, on any devices. `stream` is one of the target's. */
  dsdk_status (*copy)(bridge_stream *stream, void *dst, const void *src, uint64_t bytes);
  dsdk_status (*fill)(bridge_stream *stream, void *dst, uint8_t value, uint64_t bytes);

  bridge_stream *(*current_stream)(bridge_device *device);
  dsdk_status (*create_stream)(bridge_device *device, bridge_stream **stream);
  void (*destroy_stream)(bridge_stream *stream);
  /* This thread's ops go to `stream`, from the one call until the other. */
  dsdk_status (*push_stream)(bridge_stream *stream);
  void (*pop_stream)(bridge_stream *stream);
  /* Reports a failure of this thread's work that nothing has yet reported. */
  dsdk_status (*wait_stream)(bridge_stream *stream, uint64_t timeout_ns);
  /* For a wait that the user did not ask for: it leaves failures with the values that have them.
   * It asks `stops`, which may be NULL, now and then, and fails at once if that says yes. */
  dsdk_status (*finish_stream)(bridge_stream *stream, int (*stops)(void));

  dsdk_status (*record_event)(bridge_stream *stream, bridge_event **event);
  void (*destroy_event)(bridge_event *event);
  dsdk_status (*wait_event)(bridge_event *event, uint64_t timeout_ns);
  dsdk_status (*order_after)(bridge_stream *stream, bridge_event *event);

  dsdk_status (*synchronize)(bridge_device *device);
  dsdk_status (*empty_cache)(bridge_device *device);
  dsdk_status (*memory)(bridge_device *device, bridge_memory *memory);

  /* Queues a program on the current stream. Each result gets a new allocation's address. `served`
   * is false, and nothing has happened, if the arguments are not aligned or do not overlap as the
   * recorded ones, if this thread's ops are intercepted, or if plans have been forgotten since. */
  dsdk_status (*launch)(const bridge_program *program, const void *const *arguments, void **results,
                        bool *served);
  /* It takes the GIL. */
  void (*release_program)(bridge_program *program);
} bridge_table;

#endif
