// Folds affine maps of channels into the weights of the convolution or linear layer before or after them:
// frozen batch norms, layer scales, attention's scale, and batch norms on either side.
//
//   (conv(x, w, b) * scale + shift)      becomes      conv(x, w * scale, b * scale + shift)
//   conv(batch_norm(x), w, b)            becomes      conv(x, w * scale, b + w @ shift), if it has no padding
//
// It runs once the layers have their names, and before calibration, which so sees the tensors that the
// kernels will. A weight that several layers share takes a map only if all of them give it the same one.
#pragma once

#include "layers/layer.h"

namespace jitquant {

struct AffineFolding {
  // A map before a layer balances the layer's input. Without calibration, nothing would show what that is
  // worth.
  bool foldsInputs = false;
  // A layer's result may get per-tensor qparams, so a map after it must not make its channels too unequal.
  bool hasPerTensorOutputs = false;
};

// Takes the layers that were folded away out of `layers`, and returns them.
std::vector<LayerReport> foldAffineMaps(Program& program, Layers& layers, const AffineFolding& options);

}  // namespace jitquant
