// Whether the code shows that a last layer gives one score for each class. Any other may as well give an
// embedding, a picture or a frame of audio.
#pragma once

#include "analysis/static_values.h"

namespace jitquant {

// The rows of the largest embedding table, or 0 if there is none.
int64_t vocabularySize(const Program& program, StaticValues& statics);

// True if the layer is named for classes, has an output for each token of the vocabulary, or reads the
// globally pooled features of a CNN. `layer` is a convolution or a matrix product.
bool isClassHead(Node* layer, int64_t vocabulary, StaticValues& statics);

}  // namespace jitquant
