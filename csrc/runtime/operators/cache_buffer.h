// A buffer with room for a KV cache to grow in. Tensors are views of it, and a step appends to its view.
//
//   header | claimed[streams] | stream 0: capacity rows | stream 1 | ...
//
// A stream is one index of the dimensions before the sequence, such as one head of one batch element. Each
// has a count of the rows that were handed out. A row is handed out once, by a compare-and-swap, so no step
// writes what another tensor shows. All of this lies in the tensor's own storage: it needs no table of live
// buffers, and is freed with the last view.
#pragma once

#include "runtime/operators/context.h"

namespace jitquant::runtime {

// In these, `dim` is the sequence, and counts from 0.

// The number of leading dimensions that make the streams.
int64_t streamDimsOf(int64_t rank, int64_t dim);

// A float32 view of a new buffer, with none of its rows claimed yet.
Tensor allocateCache(Context& context, SizesView sizes, int64_t dim);

// Whether the rows of `wanted` from `first` on are now the caller's to write. That takes a view of a cache
// buffer whose streams were all claimed up to just there. `wanted` lies in the storage of `base`, and may
// reach past it.
bool claimRows(Context& context, const Tensor& base, const Tensor& wanted, int64_t dim, int64_t first);

}  // namespace jitquant::runtime
