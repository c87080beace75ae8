#include "graphs.h"

#include <stdlib.h>
#include <string.h>

static void discard(const oar_device *gpu, oar_cuda_graph *graph) {
  if (graph->executable)
    gpu->cuGraphExecDestroy(graph->executable);
  if (graph->graph)
    gpu->cuGraphDestroy(graph->graph);
  oar_cuda_free_batch(&graph->batch);
  free(graph->nodes);
  *graph = (oar_cuda_graph){0};
}

void oar_cuda_destroy_graphs(const oar_device *gpu, oar_cuda_graphs *graphs) {
  for (size_t i = 0; i < OAR_CUDA_KEPT_GRAPHS; ++i)
    discard(gpu, &graphs->kept[i]);
}

static oar_device_status build(const oar_device *gpu, oar_cuda_graph *graph,
                               const oar_cuda_batch *batch, oar_cuda_node *node,
                               oar_device_error *error) {
  graph->nodes = malloc(batch->count * sizeof *graph->nodes);
  if (!graph->nodes)
    return oar_device_fail_to_allocate(error, batch->count * sizeof *graph->nodes);
  CUgraph created;
  OAR_CUDA_TRY(gpu, error, cuGraphCreate, &created, 0);
  graph->graph = created;
  for (size_t i = 0; i < batch->count; ++i) {
    const oar_cuda_launch *launch = &batch->launches[i];
    uint64_t *words;
    OAR_DEVICE_TRY(oar_cuda_append(&graph->batch, launch->kernel, launch->function, launch->grid,
                                   &words, error));
    memcpy(words, batch->words + launch->first_word,
           oar_gpu_word_count(launch->kernel) * sizeof *words);
    OAR_DEVICE_TRY(oar_cuda_describe(gpu, batch, i, node, error));
    const CUgraphNode *previous = i > 0 ? &graph->nodes[i - 1] : NULL;
    OAR_CUDA_TRY(gpu, error, cuGraphAddKernelNode, &graph->nodes[i], created, previous,
                 previous ? 1 : 0, &node->description);
  }
  CUgraphExec executable;
  OAR_CUDA_TRY(gpu, error, cuGraphInstantiateWithFlags, &executable, created, 0);
  graph->executable = executable;
  return OAR_DEVICE_OK;
}

static oar_device_status update(const oar_device *gpu, oar_cuda_graph *graph,
                                const oar_cuda_batch *batch, oar_cuda_node *node,
                                oar_device_error *error) {
  for (size_t i = 0; i < batch->count; ++i) {
    const oar_cuda_launch *wanted = &batch->launches[i];
    oar_cuda_launch *kept = &graph->batch.launches[i];
    const uint64_t *wanted_words = batch->words + wanted->first_word;
    uint64_t *kept_words = graph->batch.words + kept->first_word;
    size_t bytes = oar_gpu_word_count(wanted->kernel) * sizeof *kept_words;
    if (kept->grid == wanted->grid && memcmp(kept_words, wanted_words, bytes) == 0)
      continue;
    OAR_DEVICE_TRY(oar_cuda_describe(gpu, batch, i, node, error));
    OAR_CUDA_TRY(gpu, error, cuGraphExecKernelNodeSetParams, graph->executable, graph->nodes[i],
                 &node->description);
    kept->grid = wanted->grid;
    memcpy(kept_words, wanted_words, bytes);
  }
  return OAR_DEVICE_OK;
}

static bool has_same_kernels(const oar_cuda_batch *a, const oar_cuda_batch *b) {
  for (size_t i = 0; i < a->count && i < b->count; ++i)
    if (a->launches[i].kernel != b->launches[i].kernel)
      return false;
  return a->count == b->count;
}

/* Notes a shape that has no graph, and returns whether it is likely never to come again. */
static bool is_passing(oar_cuda_graphs *graphs, uint64_t shape) {
  for (size_t i = 0; i < OAR_CUDA_KEPT_GRAPHS; ++i)
    if (graphs->seen[i] == shape) {
      graphs->new_in_a_row = 0;
      return false;
    }
  graphs->seen[graphs->seen_count++ % OAR_CUDA_KEPT_GRAPHS] = shape;
  return ++graphs->new_in_a_row > OAR_CUDA_NEW_SHAPES_IN_A_ROW;
}

/* The graph of this shape; or for a passing shape the latest graph; or else a free place, or the
 * graph that has been idle longest. */
static oar_cuda_graph *choose(oar_cuda_graphs *graphs, const oar_cuda_batch *batch,
                              uint64_t shape) {
  oar_cuda_graph *oldest = graphs->kept, *latest = graphs->kept;
  for (oar_cuda_graph *graph = graphs->kept; graph < graphs->kept + OAR_CUDA_KEPT_GRAPHS; ++graph) {
    if (graph->last_use > 0 && graph->shape == shape) {
      graphs->new_in_a_row = 0;
      return graph;
    }
    oldest = graph->last_use < oldest->last_use ? graph : oldest;
    latest = graph->last_use > latest->last_use ? graph : latest;
  }
  return is_passing(graphs, shape) && has_same_kernels(&latest->batch, batch) ? latest : oldest;
}

oar_device_status oar_cuda_replay(const oar_device *gpu, oar_cuda_graphs *graphs,
                                  const oar_cuda_batch *batch, oar_cuda_node *node, CUstream stream,
                                  oar_device_error *error) {
  uint64_t shape = oar_cuda_hash_shape(batch);
  oar_cuda_graph *graph = choose(graphs, batch, shape);
  /* Even for another shape, updating every node costs less than instantiating. */
  bool can_update = has_same_kernels(&graph->batch, batch);
  if (!can_update)
    discard(gpu, graph);
  oar_device_status status = (can_update ? update : build)(gpu, graph, batch, node, error);
  if (status != OAR_DEVICE_OK) {
    discard(gpu, graph);
    return status;
  }
  graph->shape = shape;
  graph->last_use = ++graphs->uses;
  return OAR_CUDA_CALL(gpu, error, cuGraphLaunch, graph->executable, stream);
}
