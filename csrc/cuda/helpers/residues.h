// Finds what rounding took from the LSEs that are too large to hold the logarithm of their sums.
#pragma once

#include "core/api.h"

namespace flash::cuda {

// What else it prepares, since it is the first kernel of a backward that has any queries.
struct Resets {
  int* counters;  // to zero
  int count;
  float* delta;  // to mark as pending, unless null
};

// Fills `residues`, which are laid out like the LSE. They are 0 but in extreme rows.
void find_residues(const BackwardArgs& args, float* residues, int multiprocessors, Queue queue,
                   Resets resets = {});

}  // namespace flash::cuda
