// What the user asked for: a mode, and a scheme for each submodule.
#pragma once

#include "layers/layer.h"
#include "observe/observer.h"

namespace jitquant {

struct Scheme {
  std::optional<QConfig> observers;  // none in the tuned scheme
  ObserverSpec activation, weight;
};

struct Settings {
  Mode mode = Mode::Static;
  std::vector<Scheme> schemes;
  std::map<std::string, int64_t> schemeByPath;

  bool isTuned() const { return schemes.size() == 1 && !schemes[0].observers; }
};

Scheme schemeOf(const QConfig& qconfig, const std::string& path);

// Refuses a key that names no submodule of `root`.
Settings settingsFor(const Module& root, const QConfigs& qconfigs, QuantType type);

// 8-bit activations, 7-bit weights for each channel, and 8-bit tables.
Settings tunedSettings(Mode mode);

// Gives each layer the scheme of its nearest configured ancestor.
void assignSchemes(Layers& layers, const Settings& settings);

// " (did you mean ...?)" if one of the names is near enough; else empty.
std::string suggestion(const std::string& wanted, const std::vector<std::string>& names);

}  // namespace jitquant
