/* Oarlock's device ABI, for plug-ins. docs/device-abi.md is its reference.
 *
 * A plug-in is a shared library that exports `oar_device_plugin`. The built-in devices fill in the
 * same table. A struct that starts with `struct_size` gains fields only at its end, with a new
 * minor version; read no field past the size that you are given.
 *
 * Threads: functions that take a device may be called from several threads at once. One thread
 * uses a queue at a time.
 *
 * Ownership: whatever a function is given is borrowed until it returns, unless it says otherwise.
 * The runtime releases all that it has created, each object before its device. */

#ifndef OARLOCK_DEVICE_H
#define OARLOCK_DEVICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define OAR_DEVICE_ABI_MAJOR 1
#define OAR_DEVICE_ABI_MINOR 0

typedef enum oar_device_status {
  OAR_DEVICE_OK = 0,
  /* The hardware cannot run this program. */
  OAR_DEVICE_UNSUPPORTED = 1,
  OAR_DEVICE_OUT_OF_MEMORY = 2,
  OAR_DEVICE_FAILED = 3,
} oar_device_status;

/* A function that fails writes the cause here. Never NULL. */
typedef struct oar_device_error {
  char message[512];
} oar_device_error;

/* Each plug-in defines these for itself. */
typedef struct oar_device oar_device;
typedef struct oar_device_program oar_device_program;
typedef struct oar_device_queue oar_device_queue;

typedef struct oar_device_options {
  size_t struct_size;
  /* The most host threads that one queue may use; 0 leaves it to the device. */
  int32_t threads;
  /* Which one to open, counted from 0. Always 0 without OAR_DEVICE_IS_NUMBERED. */
  int32_t index;
} oar_device_options;

typedef struct oar_device_code {
  size_t struct_size;
  /* What the code needs of the hardware. Check it before touching the code. */
  const char *architecture;
  const char *const *features;
  size_t feature_count;
  const void *data;
  size_t size;
  /* A launch picks its kernel by an index into these. */
  const char *const *symbols;
  size_t symbol_count;
} oar_device_code;

/* `size` bytes at `offset` in an allocation. The runtime has checked that they lie inside it. */
typedef struct oar_device_buffer {
  void *memory;
  size_t offset;
  size_t size;
} oar_device_buffer;

typedef struct oar_device_launch {
  size_t struct_size;
  const oar_device_program *program;
  size_t kernel;
  const oar_device_buffer *buffers;
  size_t buffer_count;
  const int64_t *scalars;
  size_t scalar_count;
  /* The items [0, work), to be run in ranges of at least `grain`. Both are positive. */
  int64_t work;
  int64_t grain;
  /* For each thread that takes part. */
  size_t scratch_bytes;
} oar_device_launch;

/* The first failed check that a kernel has reported. `code` is 0 when there is none. */
typedef struct oar_device_fault {
  int64_t code;
  int64_t value;
  int64_t bound;
} oar_device_fault;

/* The first field of each optional ability. The runtime skips the types that it does not know. */
typedef struct oar_device_extension {
  size_t struct_size;
  uint32_t type;
  const struct oar_device_extension *next;
} oar_device_extension;

#define OAR_DEVICE_EXTENSION_TIMING 1

typedef struct oar_device_timing {
  oar_device_extension extension;
  /* As `launch`, and stores the kernel's duration by the time `synchronize` returns. */
  oar_device_status (*timed_launch)(oar_device_queue *queue, const oar_device_launch *launch,
                                    double *seconds, oar_device_error *error);
} oar_device_timing;

#define OAR_DEVICE_EXTENSION_BORROWING 2

/* Elements to copy between two places on the device that share no byte. There is at least one. */
typedef struct oar_device_strided_copy {
  size_t struct_size;
  /* The addresses of the first element, with any alignment. */
  const void *source;
  void *destination;
  size_t element_bytes;
  /* At most 16. */
  size_t rank;
  const int64_t *shape;
  /* In bytes, of any sign; NULL means dense and row-major. */
  const int64_t *source_strides;
  const int64_t *destination_strides;
} oar_device_strided_copy;

/* Lets the application pass tensors that are on the device. Each `memory` is then an address. */
typedef struct oar_device_borrowing {
  oar_device_extension extension;
  /* A dense tensor at a multiple of this is given to kernels as a `memory` of its own. */
  size_t alignment;
  /* Admits the application's bytes until `synchronize`. Later commands see what the application
   * has written to them. If they are not the device's, it returns OAR_DEVICE_UNSUPPORTED, with a
   * message that can follow the tensor's name. */
  oar_device_status (*borrow)(oar_device_queue *queue, const void *address, size_t size,
                              oar_device_error *error);
  /* A command, in order with the others. */
  oar_device_status (*copy_strided)(oar_device_queue *queue, const oar_device_strided_copy *copy,
                                    oar_device_error *error);
} oar_device_borrowing;

#define OAR_DEVICE_EXTENSION_COLLECTIVES 3

/* The devices of a group of ranks, as one of them sees it. Each plug-in defines it for itself. */
typedef struct oar_device_communicator oar_device_communicator;

typedef struct oar_device_unique_id {
  char bytes[128];
} oar_device_unique_id;

typedef enum oar_device_collective_kind {
  /* The two buffers have one size, and may be the same. Every member gets the same bits. */
  OAR_DEVICE_ALL_REDUCE = 0,
  /* The destination gets each member's source, in their order. */
  OAR_DEVICE_ALL_GATHER = 1,
  /* The source has a block for each member, which gets the reduction of its blocks. */
  OAR_DEVICE_REDUCE_SCATTER = 2,
  /* The transfers proceed together, as between ncclGroupStart and ncclGroupEnd. */
  OAR_DEVICE_SEND_RECEIVE = 3,
} oar_device_collective_kind;

/* The peer, which may be the member itself, has a matching one of the same size. None is empty. */
typedef struct oar_device_transfer {
  int32_t peer;
  bool is_send;
  oar_device_buffer buffer;
} oar_device_transfer;

typedef struct oar_device_collective {
  size_t struct_size;
  oar_device_communicator *communicator;
  oar_device_collective_kind kind;
  /* With 0, it is in order with the other commands. With any other, a small number, it follows the
   * earlier ones, but later ones need not follow it until `wait` names the ticket. */
  size_t ticket;
  /* For the first three kinds. They are not empty. */
  oar_device_buffer source;
  oar_device_buffer destination;
  /* For a reduction: NumPy's name for the dtype, and "sum", "prod", "max" or "min". */
  const char *dtype;
  const char *combiner;
  /* For the last kind. There may be none. */
  const oar_device_transfer *transfers;
  size_t transfer_count;
} oar_device_collective;

/* Collectives between devices, as in NCCL. Without them the runtime goes through the host and MPI.
 * Every member submits the same collectives in the same order, even after a kernel's failed check.
 * Every function is required. */
typedef struct oar_device_collectives {
  oar_device_extension extension;
  /* Comes before the others, perhaps more than once. It must not wait for another rank. */
  oar_device_status (*prepare)(oar_device *device, oar_device_error *error);
  /* One member makes the id, and the runtime takes it to the others. */
  oar_device_status (*get_unique_id)(oar_device *device, oar_device_unique_id *id,
                                     oar_device_error *error);
  /* All `size` members call it at about the same time, and it may block until they have. */
  oar_device_status (*create_communicator)(oar_device *device, const oar_device_unique_id *id,
                                           int32_t size, int32_t position,
                                           oar_device_communicator **communicator,
                                           oar_device_error *error);
  /* Reports a failure that has happened in the background. It must not block. */
  oar_device_status (*check_communicator)(oar_device_communicator *communicator,
                                          oar_device_error *error);
  /* Gives up the collectives under way, so that queues can finish. After it, the communicator is
   * only aborted again or destroyed. */
  void (*abort_communicator)(oar_device_communicator *communicator);
  void (*destroy_communicator)(oar_device_communicator *communicator);

  /* A reduction that it declines goes through the host. "max" and "min" must propagate NaN. */
  bool (*can_reduce)(const char *dtype, const char *combiner);
  /* These two are commands, and must not wait for another rank's device. */
  oar_device_status (*submit)(oar_device_queue *queue, const oar_device_collective *collective,
                              oar_device_error *error);
  oar_device_status (*wait)(oar_device_queue *queue, size_t ticket, oar_device_error *error);
  /* Whether all commands so far have finished. It must not block: the runtime polls it, under a
   * time-out, before it transfers or synchronizes. */
  oar_device_status (*query)(oar_device_queue *queue, bool *is_idle, oar_device_error *error);
} oar_device_collectives;

#define OAR_DEVICE_EXTENSION_MEMORY 4

/* Lets the runtime choose among the variants of a training step. */
typedef struct oar_device_memory {
  oar_device_extension extension;
  /* An allocation of more than half of this takes a multiple of it. At least 1. */
  size_t page_bytes;
  /* What allocations could still take, after those of every process. */
  oar_device_status (*free_bytes)(oar_device *device, size_t *bytes, oar_device_error *error);
} oar_device_memory;

#define OAR_DEVICE_EXTENSION_HOST_COPIES 5

typedef struct oar_device_host_copy {
  size_t struct_size;
  /* A small number, which no other copy under way on the queue has. */
  size_t ticket;
  bool is_upload;
  /* It is not empty. */
  oar_device_buffer buffer;
  /* As many bytes, inside memory from `allocate_on_host`. */
  void *host;
} oar_device_host_copy;

/* Uploads and downloads beside the other commands. Without them, offloading takes turns with the
 * kernels. Every function is required. */
typedef struct oar_device_host_copies {
  oar_device_extension extension;
  /* As `allocate` and `deallocate`, but `memory` is an address of the host's. */
  oar_device_status (*allocate_on_host)(oar_device *device, size_t size, void **memory,
                                        oar_device_error *error);
  void (*deallocate_on_host)(oar_device *device, void *memory);
  /* The copy follows the earlier commands. Later ones need not follow it until `wait` is given the
   * same copy. `synchronize` completes it in any case. */
  oar_device_status (*start)(oar_device_queue *queue, const oar_device_host_copy *copy,
                             oar_device_error *error);
  oar_device_status (*wait)(oar_device_queue *queue, const oar_device_host_copy *copy,
                            oar_device_error *error);
} oar_device_host_copies;

/* Any host address serves as a `memory`, so weights, inputs and outputs are used in place. */
#define OAR_DEVICE_USES_HOST_MEMORY 1u
/* A machine may have several of the device, and "name:N" chooses one. */
#define OAR_DEVICE_IS_NUMBERED 2u

/* Every function is required. */
typedef struct oar_device_api {
  size_t struct_size;
  uint32_t abi_major;
  uint32_t abi_minor;
  const oar_device_extension *extensions;
  /* The device runs the artifacts that ask for this name. */
  const char *name;
  uint64_t flags;

  oar_device_status (*open)(const oar_device_options *options, oar_device **device,
                            oar_device_error *error);
  void (*close)(oar_device *device);

  oar_device_status (*load_program)(oar_device *device, const oar_device_code *code,
                                    oar_device_program **program, oar_device_error *error);
  void (*unload_program)(oar_device *device, oar_device_program *program);

  /* `size` is positive. The memory is aligned to 64 bytes or more, and its contents undefined. */
  oar_device_status (*allocate)(oar_device *device, size_t size, void **memory,
                                oar_device_error *error);
  void (*deallocate)(oar_device *device, void *memory);

  oar_device_status (*create_queue)(oar_device *device, oar_device_queue **queue,
                                    oar_device_error *error);
  void (*destroy_queue)(oar_device_queue *queue);

  /* These four take effect in the order of their calls, by the time `synchronize` returns. The
   * memory that they name, the host's too, stays valid until then. No transfer is empty, and the
   * two sides of a copy have one size and may overlap. */
  oar_device_status (*launch)(oar_device_queue *queue, const oar_device_launch *launch,
                              oar_device_error *error);
  oar_device_status (*copy)(oar_device_queue *queue, const oar_device_buffer *source,
                            const oar_device_buffer *destination, oar_device_error *error);
  oar_device_status (*upload)(oar_device_queue *queue, const void *source,
                              const oar_device_buffer *destination, oar_device_error *error);
  oar_device_status (*download)(oar_device_queue *queue, const oar_device_buffer *source,
                                void *destination, oar_device_error *error);

  /* Waits for the queue, then reports its fault and clears it. Ends every call, failed or not,
   * and precedes each collective that goes through the host and each turn of the CPU. */
  oar_device_status (*synchronize)(oar_device_queue *queue, oar_device_fault *fault,
                                   oar_device_error *error);
} oar_device_api;

/* The one symbol that a plug-in exports. The table lasts as long as the library. */
__attribute__((visibility("default"))) const oar_device_api *oar_device_plugin(void);

#ifdef __cplusplus
}
#endif

#endif
