#ifndef OAR_DEVICE_WHOLE_ELF_H
#define OAR_DEVICE_WHOLE_ELF_H

#include <elf.h>
#include <stdbool.h>
#include <string.h>

static inline bool oar_lies_within(uint64_t offset, uint64_t size, size_t limit) {
  return offset <= limit && size <= limit - offset;
}

/* Neither dlopen nor the CUDA driver looks at a file's size: each reads on past its end. */
static inline bool oar_is_whole_elf(const unsigned char *data, size_t size) {
  Elf64_Ehdr header;
  if (size < sizeof header || memcmp(data, ELFMAG, SELFMAG) != 0)
    return false;
  memcpy(&header, data, sizeof header);
  if (!oar_lies_within(header.e_phoff, header.e_phnum * sizeof(Elf64_Phdr), size) ||
      !oar_lies_within(header.e_shoff, header.e_shnum * sizeof(Elf64_Shdr), size))
    return false;
  for (size_t i = 0; i < header.e_phnum; ++i) {
    Elf64_Phdr segment;
    memcpy(&segment, data + header.e_phoff + i * sizeof segment, sizeof segment);
    if (segment.p_filesz > 0 && !oar_lies_within(segment.p_offset, segment.p_filesz, size))
      return false;
  }
  return true;
}

#endif
