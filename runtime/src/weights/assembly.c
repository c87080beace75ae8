#include "weights/assembly.h"

#include <stdlib.h>

#include "dtype.h"
#include "error.h"
#include "layout.h"
#include "weights/conversion.h"
#include "weights/matching.h"

static bool is_dense(const oar_shape *extents, const oar_view *view) {
  int64_t stride = 1;
  for (int32_t axis = extents->rank - 1; axis >= 0; stride *= extents->sizes[axis--])
    if (extents->sizes[axis] > 1 && view->strides[axis] != stride)
      return false;
  return true;
}

/* `strides` receives the tensor's, which are in bytes. */
static oar_tensor as_tensor(char *base, oar_dtype dtype, const oar_shape *extents,
                            const oar_view *view, int64_t *strides) {
  int64_t element = (int64_t)oar_dtype_size(dtype);
  oar_tensor tensor = {base + view->offset * element, dtype, extents->rank, {0}, strides, false};
  for (int32_t axis = 0; axis < extents->rank; ++axis) {
    tensor.shape[axis] = extents->sizes[axis];
    strides[axis] = view->strides[axis] * element;
  }
  return tensor;
}

static oar_status read_dense(const oar_stored_tensor *tensor, const oar_piece *piece,
                             oar_dtype dtype, void *dense, oar_error *error) {
  if (is_dense(&piece->extents, &piece->source))
    return oar_read_elements(tensor, (size_t)piece->source.offset,
                             (size_t)oar_element_count(&piece->extents), dtype, dense, error);
  size_t count = (size_t)oar_element_count(&tensor->shape);
  char *whole = malloc(count * oar_dtype_size(dtype));
  if (!whole)
    return oar_fail_to_allocate(error);
  oar_status status = oar_read_elements(tensor, 0, count, dtype, whole, error);
  int64_t strides[OAR_MAX_RANK];
  oar_tensor source = as_tensor(whole, dtype, &piece->extents, &piece->source, strides);
  if (status == OAR_OK)
    oar_gather(&source, dense);
  free(whole);
  return status;
}

static oar_status read_piece(const oar_stored_tensor *tensor, const oar_piece *piece,
                             oar_dtype dtype, void *parameter, oar_error *error) {
  int64_t strides[OAR_MAX_RANK];
  oar_tensor place = as_tensor(parameter, dtype, &piece->extents, &piece->destination, strides);
  if (is_dense(&piece->extents, &piece->destination))
    return read_dense(tensor, piece, dtype, place.data, error);
  void *dense = malloc(oar_tensor_bytes(&place));
  if (!dense)
    return oar_fail_to_allocate(error);
  oar_status status = read_dense(tensor, piece, dtype, dense, error);
  if (status == OAR_OK)
    oar_scatter(dense, &place);
  free(dense);
  return status;
}

oar_status oar_assemble(const oar_checkpoint *checkpoint, const oar_parameter *parameter,
                        const oar_form *form, void *destination, oar_error *error) {
  for (size_t i = 0; i < form->piece_count; ++i) {
    const oar_piece *piece = &form->pieces[i];
    if (oar_element_count(&piece->extents) > 0)
      OAR_TRY(read_piece(oar_find_piece(checkpoint, piece), piece, parameter->dtype, destination,
                         error));
  }
  return OAR_OK;
}
