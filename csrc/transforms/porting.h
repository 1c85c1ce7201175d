// Ops that were put in for a GPU, for MKL-DNN or for phones become the plain ops that they stand for.
// Each function takes a flat program, and sets `wasPorted` if it changes it.
#pragma once

#include "ir/program.h"

namespace jitquant {

// Devices in the code and in attributes, pinned memory, autocast's casts, and the convolutions that freezing
// fuses for cuDNN or MIOpen.
void moveToCpu(Program& program, Warnings& warnings);

// From torch.utils.mkldnn and optimize_for_inference. Refuses an op that it does not know.
void leaveMkldnn(Program& program);

// From optimize_for_mobile, where libtorch has XNNPACK to load it with.
void unpackMobileOps(Program& program);

}  // namespace jitquant
