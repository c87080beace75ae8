/* oar-run's reader of .npz files survives any damage to one. */

#include "check.h"
#include "npy.h"
#include "npz.h"
#include "zip.h"

static const float VALUES[6] = {1, 2, 3, 4, 5, 6};

/* Whether the file yields the input; if so, it must be the one that was written. */
static bool yields_input(const oar_entry_point *entry, const unsigned char *bytes, size_t size) {
  write_file("damaged.npz", bytes, size);
  npz_inputs file = {0};
  oar_tensor inputs[2] = {0};
  bool found = npz_read_inputs("damaged.npz", entry, &file, inputs, &error) == OAR_OK &&
               inputs[0].dtype != OAR_DTYPE_NONE;
  CHECK(!found || (oar_tensor_bytes(&inputs[0]) == sizeof VALUES &&
                   memcmp(inputs[0].data, VALUES, sizeof VALUES) == 0));
  npz_close_inputs(&file);
  return found;
}

/* The archive's CRC shields the array's header, so that is damaged on its own. */
static void damage_header(const oar_tensor_info *info, const npy_header *header, size_t head_size) {
  size_t size = head_size + sizeof VALUES;
  unsigned char *array = calloc(size, 1);
  for (size_t i = 0; i < head_size; ++i)
    for (int value = 0; value < 256; ++value) {
      memcpy(array, header, head_size);
      array[i] = (unsigned char)value;
      oar_tensor tensor;
      int64_t strides[OAR_MAX_RANK];
      if (npy_view(array, size, info, &tensor, strides, &error) == OAR_OK)
        CHECK((unsigned char *)tensor.data + oar_tensor_bytes(&tensor) == array + size);
    }
  free(array);
}

int main(void) {
  oar_model *model;
  CHECK_OK(oar_model_load("affine.oar", NULL, &model, &error));
  const oar_entry_point *entry = oar_model_entry_point(model, NULL);
  npy_header header;
  size_t head_size =
      npy_describe(&(oar_tensor){NULL, OAR_FLOAT32, 2, {2, 3}, NULL, false}, &header);
  FILE *file = fopen("whole.npz", "wb");
  zip_write(file, &(zip_entry){"x", ".npy", &header, head_size, VALUES, sizeof VALUES, 0, 0}, 1);
  CHECK(fclose(file) == 0);

  size_t size;
  unsigned char *bytes = read_file("whole.npz", &size);
  CHECK(yields_input(entry, bytes, size));
  for (size_t i = 0; i < size; ++i) {
    CHECK(!yields_input(entry, bytes, i));
    for (int bit = 0; bit < 8; ++bit) {
      bytes[i] ^= 1 << bit;
      yields_input(entry, bytes, size);
      bytes[i] ^= 1 << bit;
    }
  }
  damage_header(oar_input_info(entry, 0), &header, head_size);
  free(bytes);
  oar_model_free(model);
}
