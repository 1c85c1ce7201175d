// Embedding bags on the int8 and 4-bit kernels. They only sum, so a mean is divided out afterwards.
#pragma once

#include "ir/builder.h"

namespace jitquant {

struct BagCall {
  Value* indices;
  Value* offsets;
  Value* sampleWeights;
  Value* includesLastOffset;
  bool mean;
};

// Packs a float table with each row's own minimum and maximum.
Value* insertRowwisePack(Builder& builder, Value* table, int bits);
std::string bagKernel(int bits, bool rowwise);

Value* insertBag(Builder& builder, const std::string& kernel, Value* packed, const BagCall& call);

}  // namespace jitquant
