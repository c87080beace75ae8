#ifndef OAR_SUMMARY_H
#define OAR_SUMMARY_H

#include "oarlock.h"

/* Prints one line: a dense tensor's name, dtype, shape and first elements. */
void print_summary(const char *name, const oar_tensor *tensor);

#endif
