/* Runs batches as CUDA graphs, of which it keeps one for each recent shape.
 *
 * The shape only picks a graph. Each node is then compared with its launch, and updated if it
 * differs, so a graph that has been left with old addresses is never run with them.
 *
 * Generation runs the same kernels at sizes that never come again. So after a few new shapes in a
 * row, each takes over the graph before it, and gets one of its own only if it comes back soon.
 *
 * Graphs are built node by node. While a stream is being captured, another thread of the
 * application could not synchronize the GPU. */

#ifndef OAR_CUDA_GRAPHS_H
#define OAR_CUDA_GRAPHS_H

#include "batch.h"

enum { OAR_CUDA_KEPT_GRAPHS = 64, OAR_CUDA_NEW_SHAPES_IN_A_ROW = 4 };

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
  /* The latest shapes that were new, in a ring, and how many have been new since one was not. */
  uint64_t seen[OAR_CUDA_KEPT_GRAPHS];
  uint64_t seen_count;
  uint64_t new_in_a_row;
} oar_cuda_graphs;

/* `batch` is not empty. `node` is room to work in. */
oar_device_status oar_cuda_replay(const oar_device *gpu, oar_cuda_graphs *graphs,
                                  const oar_cuda_batch *batch, oar_cuda_node *node, CUstream stream,
                                  oar_device_error *error);

void oar_cuda_destroy_graphs(const oar_device *gpu, oar_cuda_graphs *graphs);

#endif
