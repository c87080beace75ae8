#include "zip.h"

#include <string.h>

#include "error.h"

enum {
  LOCAL_SIGNATURE = 0x04034b50,
  ENTRY_SIGNATURE = 0x02014b50,
  END_SIGNATURE = 0x06054b50,
  END64_SIGNATURE = 0x06064b50,
  LOCATOR_SIGNATURE = 0x07064b50,
  LOCAL_BYTES = 30,
  ENTRY_BYTES = 46,
  END_BYTES = 22,
  END64_BYTES = 56,
  LOCATOR_BYTES = 20,
  ZIP64_TAG = 1,
  ZIP64_VERSION = 45,
  UTF8_FLAG = 1 << 11,
  FIRST_DAY = 0x21,
};

/* A 32-bit field with this value is found among the member's ZIP64 fields instead. */
static const uint64_t DEFERRED = 0xFFFFFFFF;

static uint32_t update_crc(uint32_t crc, const unsigned char *data, size_t size) {
  /* table[k][b] is the effect of the byte b followed by k zeros. */
  static uint32_t table[8][256];
  if (table[0][1] == 0)
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t value = byte;
      for (int k = 0; k < 8; ++k) {
        for (int bit = 0; bit < 8; ++bit)
          value = value >> 1 ^ (value & 1 ? 0xEDB88320u : 0);
        table[k][byte] = value;
      }
    }
  crc = ~crc;
  for (; size >= 8; data += 8, size -= 8) {
    uint64_t word;
    memcpy(&word, data, 8);
    word ^= crc;
    crc = 0;
    for (int k = 0; k < 8; ++k)
      crc ^= table[7 - k][word >> 8 * k & 0xFF];
  }
  for (; size > 0; ++data, --size)
    crc = crc >> 8 ^ table[0][(crc ^ *data) & 0xFF];
  return ~crc;
}

static bool holds(const zip_reader *reader, size_t offset, size_t size) {
  return offset <= reader->size && size <= reader->size - offset;
}

/* Zero when it lies outside the archive. */
static size_t field(const zip_reader *reader, size_t offset, size_t size) {
  uint64_t value = 0;
  if (holds(reader, offset, size))
    memcpy(&value, reader->archive + offset, size);
  return value;
}

static bool has_record(const zip_reader *reader, size_t offset, uint32_t signature, size_t size) {
  return holds(reader, offset, size) && field(reader, offset, 4) == signature;
}

static oar_status fail_damaged(oar_error *error) {
  return oar_fail(error, OAR_INVALID_ARGUMENT, "it is not an .npz file, or it is damaged");
}

oar_status zip_open(unsigned char *archive, size_t size, zip_reader *reader, oar_error *error) {
  *reader = (zip_reader){.archive = archive, .size = size};
  size_t end = size - END_BYTES;
  /* A comment may follow the last record. */
  for (size_t comment = 0; !has_record(reader, end, END_SIGNATURE, END_BYTES); ++comment, --end)
    if (comment == UINT16_MAX)
      return fail_damaged(error);
  reader->members_left = field(reader, end + 10, 2);
  reader->next_entry = field(reader, end + 16, 4);
  size_t locator = end - LOCATOR_BYTES;
  if (has_record(reader, locator, LOCATOR_SIGNATURE, LOCATOR_BYTES)) {
    size_t end64 = field(reader, locator + 8, 8);
    if (!has_record(reader, end64, END64_SIGNATURE, END64_BYTES))
      return fail_damaged(error);
    reader->members_left = field(reader, end64 + 32, 8);
    reader->next_entry = field(reader, end64 + 48, 8);
  }
  return OAR_OK;
}

/* `values` are the size, the stored size and the offset, in the order that ZIP64 keeps them. */
static void read_deferred(const zip_reader *reader, size_t extra, size_t end, size_t values[3]) {
  while (extra < end && field(reader, extra, 2) != ZIP64_TAG)
    extra += 4 + field(reader, extra + 2, 2);
  for (size_t i = 0, next = extra + 4; i < 3 && next < end; ++i)
    if (values[i] == DEFERRED) {
      values[i] = field(reader, next, 8);
      next += 8;
    }
}

oar_status zip_next(zip_reader *reader, zip_member *member, oar_error *error) {
  size_t entry = reader->next_entry;
  size_t name = entry + ENTRY_BYTES, name_length = field(reader, entry + 28, 2);
  if (!has_record(reader, entry, ENTRY_SIGNATURE, ENTRY_BYTES + name_length))
    return fail_damaged(error);
  if (field(reader, entry + 10, 2) != 0)
    return oar_fail(error, OAR_UNSUPPORTED,
                    "it is compressed; write it with numpy.savez, not numpy.savez_compressed");
  size_t extra_end = name + name_length + field(reader, entry + 30, 2);
  size_t values[3] = {field(reader, entry + 24, 4), field(reader, entry + 20, 4),
                      field(reader, entry + 42, 4)};
  read_deferred(reader, name + name_length, extra_end, values);
  size_t size = values[0], local = values[2];
  size_t data = local + LOCAL_BYTES + field(reader, local + 26, 2) + field(reader, local + 28, 2);
  if (!has_record(reader, local, LOCAL_SIGNATURE, LOCAL_BYTES) || !holds(reader, data, size) ||
      update_crc(0, reader->archive + data, size) != field(reader, entry + 16, 4))
    return fail_damaged(error);
  *member = (zip_member){(char *)reader->archive + name, name_length, reader->archive + data, size};
  reader->next_entry = extra_end + field(reader, entry + 32, 2);
  --reader->members_left;
  return OAR_OK;
}

static void put(FILE *file, uint64_t value, size_t size) { fwrite(&value, size, 1, file); }

static void put_zeros(FILE *file, size_t size) {
  while (size-- > 0)
    fputc(0, file);
}

/* A member's own header, or its entry in the directory. Both always defer to ZIP64. */
static void put_header(FILE *file, const zip_entry *entry, bool in_directory) {
  size_t zip64_bytes = in_directory ? 24 : 16;
  put(file, in_directory ? ENTRY_SIGNATURE : LOCAL_SIGNATURE, 4);
  if (in_directory)
    put(file, ZIP64_VERSION, 2);
  put(file, ZIP64_VERSION, 2);
  put(file, UTF8_FLAG, 2);
  put_zeros(file, 4); /* Stored, at midnight. */
  put(file, FIRST_DAY, 2);
  put(file, entry->crc, 4);
  put(file, DEFERRED, 4);
  put(file, DEFERRED, 4);
  put(file, strlen(entry->stem) + strlen(entry->suffix), 2);
  put(file, 4 + zip64_bytes, 2);
  if (in_directory) {
    put_zeros(file, 10); /* No comment, the first disk, no attributes. */
    put(file, DEFERRED, 4);
  }
  fprintf(file, "%s%s", entry->stem, entry->suffix);
  put(file, ZIP64_TAG, 2);
  put(file, zip64_bytes, 2);
  put(file, entry->head_size + entry->body_size, 8);
  put(file, entry->head_size + entry->body_size, 8);
  if (in_directory)
    put(file, entry->offset, 8);
}

static void put_zip64_end(FILE *file, size_t count, uint64_t directory, uint64_t end) {
  put(file, END64_SIGNATURE, 4);
  put(file, END64_BYTES - 12, 8);
  put(file, ZIP64_VERSION, 2);
  put(file, ZIP64_VERSION, 2);
  put_zeros(file, 8);
  put(file, count, 8);
  put(file, count, 8);
  put(file, end - directory, 8);
  put(file, directory, 8);
  put(file, LOCATOR_SIGNATURE, 4);
  put_zeros(file, 4);
  put(file, end, 8);
  put(file, 1, 4);
}

void zip_write(FILE *file, zip_entry *entries, size_t count) {
  for (zip_entry *entry = entries; entry < entries + count; ++entry) {
    entry->crc =
        update_crc(update_crc(0, entry->head, entry->head_size), entry->body, entry->body_size);
    entry->offset = (uint64_t)ftell(file);
    put_header(file, entry, false);
    fwrite(entry->head, 1, entry->head_size, file);
    fwrite(entry->body, 1, entry->body_size, file);
  }
  uint64_t directory = (uint64_t)ftell(file);
  for (size_t i = 0; i < count; ++i)
    put_header(file, &entries[i], true);
  /* NumPy knows an empty archive by its starting with the plain last record. */
  if (count > 0)
    put_zip64_end(file, count, directory, (uint64_t)ftell(file));
  put(file, END_SIGNATURE, 4);
  put_zeros(file, 4);
  put(file, count > 0 ? UINT64_MAX : 0, 8);
  put(file, count > 0 ? DEFERRED : 0, 4);
  put_zeros(file, 2);
}
