/* Runs batches as CUDA graphs, of which it keeps one for each recent shape.
 *
 * The shape only picks a graph. Each node is then compared with its launch, and updated if it
 * differs, so a graph that has been left with old addresses is never run with them.
 *
 * Graphs are built node by node. While a stream is being captured, another thread of the
 * application could not synchronize the GPU. */

#ifndef OAR_CUDA_GRAPHS_H
#define OAR_CUDA_GRAPHS_H

#include "batch.h"

enum { OAR_CUDA_KEPT_GRAPHS = 64 };

typedef struct oar_cuda_graph {
  uint64_t shape;
  /* 0 while the place is free. */
  uint64_t last_use;
  /* What `executable` does. */
  oar_cuda_batch batch;
  CUgraph graph;
  CUgraphNode *nodes;
  CUgraphExec executable;
} oar_cuda_graph;

/* Starts zeroed. */
typedef struct oar_cuda_graphs {
  oar_cuda_graph kept[OAR_CUDA_KEPT_GRAPHS];
  uint64_t uses;
} oar_cuda_graphs;

/* `batch` is not empty. `node` is room to work in. */
oar_device_status oar_cuda_replay(const oar_device *gpu, oar_cuda_graphs *graphs,
                                  const oar_cuda_batch *batch, oar_cuda_node *node, CUstream stream,
                                  oar_device_error *error);

void oar_cuda_destroy_graphs(const oar_device *gpu, oar_cuda_graphs *graphs);

#endif
