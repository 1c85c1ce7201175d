// All kernels, for one instruction set. The build compiles this once for each, and names the table.
#include "runtime/kernels/attention.h"
#include "runtime/kernels/bags.h"
#include "runtime/kernels/depthwise.h"
#include "runtime/kernels/gates.h"
#include "runtime/kernels/group_norm.h"
#include "runtime/kernels/linear.h"
#include "runtime/kernels/resample.h"

namespace jitquant::runtime {

extern const Kernels JITQUANT_KERNELS;
const Kernels JITQUANT_KERNELS{linear,    conv,      depthwise, resample, elementwise, norm,
                               groupNorm, attention, rotate,    gates,    bags};

}  // namespace jitquant::runtime
