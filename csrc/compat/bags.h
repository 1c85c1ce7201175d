// Torch's finalize knows no bags, so the pass itself puts their kernels in.
#pragma once

#include "ir/graph.h"

namespace jitquant {

// Replaces the aten::embedding_bag or F.embedding_bag call that has this use of its table, if a kernel fits.
void replaceBag(const Use& use, Value* table, int bits);

}  // namespace jitquant
