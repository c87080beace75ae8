/* A queue is a stream. It only notes launches and copies, and runs them as one graph when a
 * transfer, a collective or `synchronize` follows. */

#ifndef OAR_CUDA_QUEUE_H
#define OAR_CUDA_QUEUE_H

#include "copier.h"
#include "graphs.h"
#include "side_stream.h"
#include "staging.h"
#include "stopwatch.h"

typedef struct oar_cuda_block {
  void *memory;
  size_t capacity;
} oar_cuda_block;

struct oar_device_queue {
  oar_device *gpu;
  CUstream stream;
  oar_cuda_batch batch;
  oar_cuda_graphs graphs;
  oar_cuda_staging staging;
  oar_cuda_copier copier;
  oar_cuda_stopwatch stopwatch;
  oar_cuda_side_stream side;
  /* For downloads and for uploads, which the bus carries at the same time. */
  oar_cuda_side_stream copies[2];

  oar_cuda_block scratch;
  /* Where a copy whose sides overlap stops on its way. */
  oar_cuda_block stopover;
  /* Blocks that have been outgrown, but that earlier launches of this call still use. */
  void **outgrown;
  size_t outgrown_count;
  size_t outgrown_capacity;

  void *error_words;
  bool error_words_are_clear;
  bool has_launched;

  CUevent application_work;
  bool follows_application;

  oar_cuda_node node;
};

/* The commands of the device's tables. */
oar_device_status oar_cuda_create_queue(oar_device *gpu, oar_device_queue **queue,
                                        oar_device_error *error);
void oar_cuda_destroy_queue(oar_device_queue *queue);
oar_device_status oar_cuda_enqueue_launch(oar_device_queue *queue, const oar_device_launch *launch,
                                          oar_device_error *error);
oar_device_status oar_cuda_enqueue_copy(oar_device_queue *queue, const oar_device_buffer *source,
                                        const oar_device_buffer *destination,
                                        oar_device_error *error);
oar_device_status oar_cuda_enqueue_copy_strided(oar_device_queue *queue,
                                                const oar_device_strided_copy *copy,
                                                oar_device_error *error);
oar_device_status oar_cuda_enqueue_upload(oar_device_queue *queue, const void *source,
                                          const oar_device_buffer *destination,
                                          oar_device_error *error);
oar_device_status oar_cuda_enqueue_download(oar_device_queue *queue,
                                            const oar_device_buffer *source, void *destination,
                                            oar_device_error *error);
oar_device_status oar_cuda_synchronize(oar_device_queue *queue, oar_device_fault *fault,
                                       oar_device_error *error);

/* Hands all that has been noted to the stream. */
oar_device_status oar_cuda_flush(oar_device_queue *queue, oar_device_error *error);

/* Clears the error words, if need be, before a call's first kernel. */
oar_device_status oar_cuda_prepare_for_kernels(oar_device_queue *queue, oar_device_error *error);

#endif
