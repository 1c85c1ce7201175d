#pragma once

#include <jitquant/jitquant.h>

#include "backend/backend.h"

namespace jitquant {

// The public function of this name, for any backend.
Module prepareOnDevice(const Module& module, const QConfigs& qconfigs,
                       const std::vector<std::string>& methods, QuantType type, const Backend& backend,
                       Warnings& warnings);

}  // namespace jitquant
