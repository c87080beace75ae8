/* libFuzzer's interface, which has no header for C. */

#ifndef OAR_TESTS_FUZZING_H
#define OAR_TESTS_FUZZING_H

#include "oarlock.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t capacity, unsigned seed);
/* The fuzzer's own. */
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t capacity);

/* Does all that loading and calling do with an artifact, short of loading its code. */
oar_status read_without_running(const uint8_t *data, size_t size, oar_error *cause);

#endif
