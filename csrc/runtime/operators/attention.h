#pragma once

#include "runtime/operators/calls.h"

namespace jitquant::runtime {

// The first rows of the keys and of the values, where they lie before they are copied to a new KV cache.
struct PastRows {
  Tensor keys, values;
};

// `arguments` are those of `attention`, from the mask on. The keys and values are [..., rows, width]. With
// `past`, they are float32, and their first rows are written here.
Tensor attend(Context& context, const Tensor& query, const Tensor& key, const Tensor& value,
              Arguments& arguments, std::optional<PastRows> past = {});

}  // namespace jitquant::runtime
