// prepare and convert for any backend, and two ways to ask what convert would give. The public API is
// these, with the torch backend.
#pragma once

#include <jitquant/jitquant.h>

#include "pipeline/trial.h"

namespace jitquant {

struct TunedOptions {
  Mode mode = Mode::Auto;
  Choices choices = {};
  std::vector<std::string> keep = {};  // submodules that stay callable, and attributes that stay settable
  bool hasInputs = true;               // if not, Auto is Dynamic unless the model has learned its ranges
};

Module prepareTuned(const Module& module, const TunedOptions& options, const Backend& backend,
                    Warnings& warnings);

// `prepared` is from one of our own prepare functions.
Module convert(const Module& prepared, const ConvertOptions& options, const Backend& backend,
               Warnings& warnings);

// The plan for a prepared module, as if calibration had reached every layer.
std::vector<LayerReport> preview(const Module& prepared, const Backend& backend);

// The layers whose work was folded into the weights of others. They are in no plan, but a recipe may name
// them.
std::vector<LayerReport> foldedLayers(const Module& prepared);

// The layers in `stepping` can be switched to each of their slower precisions, the others only to float.
Trial makeTrial(const Module& prepared, const Choices& choices, const std::set<std::string>& stepping,
                const Backend& backend);

}  // namespace jitquant
