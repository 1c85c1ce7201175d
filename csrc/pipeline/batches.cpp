#include "pipeline/batches.h"

#include "pipeline/prepared_format.h"
#include "quant/small_linears.h"

namespace jitquant {

std::vector<std::string> tooSmallForPerRow(const Module& prepared, const Backend& backend) {
  const Module bookkeeping = bookkeepingOf(prepared);
  Program program(prepared, interfaceIn(bookkeeping).callable);
  const Layers layers = recoverLayers(program, bookkeeping);
  StaticValues statics(program);
  std::vector<std::string> names;
  for (const Layer* layer :
       linearsTooSmallFor(Precision::PerRow, layers, backend, Calibration(bookkeeping, layers), statics))
    names.push_back(layer->report.name);
  return names;
}

}  // namespace jitquant
