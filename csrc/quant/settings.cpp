#include "quant/settings.h"

#include <torch/csrc/jit/frontend/edit_distance.h>

namespace jitquant {
namespace {

void requireSubmodules(const Module& root, const QConfigs& qconfigs) {
  std::vector<std::string> paths;
  forEachModule(root, [&](const std::string& path, const Module&) { paths.push_back(path); });
  for (const auto& [key, qconfig] : qconfigs) {
    if (std::ranges::count(paths, key) > 0) continue;
    fail("the qconfig key '", key, "' names no submodule",
         paths.size() == 1 ? "; the module has none, as is usual once it is frozen, so use the key ''"
                           : suggestion(key, paths));
  }
}

}  // namespace

std::string suggestion(const std::string& wanted, const std::vector<std::string>& names) {
  std::optional<std::pair<size_t, std::string>> best;
  for (const std::string& name : names) {
    if (name.empty()) continue;
    const size_t distance =
        name.ends_with("." + wanted) ? 1 : torch::jit::ComputeEditDistance(wanted.c_str(), name.c_str(), 0);
    if (!best || distance < best->first) best = {distance, name};
  }
  return best ? " (did you mean '" + best->second + "'?)" : "";
}

Scheme schemeOf(const QConfig& qconfig, const std::string& path) {
  const std::string subject = "qconfig of " + describePath(path);
  return {qconfig, specOf(qconfig.activation, "activation in the " + subject),
          specOf(qconfig.weight, "weight in the " + subject)};
}

Settings settingsFor(const Module& root, const QConfigs& qconfigs, QuantType type) {
  requireSubmodules(root, qconfigs);
  Settings settings{static_cast<Mode>(type), {}, {}};
  std::map<std::pair<const void*, const void*>, int64_t> known;
  for (const auto& [path, qconfig] : qconfigs) {
    settings.schemeByPath[path] = kNoScheme;
    if (!qconfig) continue;
    const auto [entry, isNew] = known.try_emplace(
        {qconfig->activation._ivalue().get(), qconfig->weight._ivalue().get()}, settings.schemes.size());
    if (isNew) settings.schemes.push_back(schemeOf(*qconfig, path));
    settings.schemeByPath[path] = entry->second;
  }
  return settings;
}

Settings tunedSettings(Mode mode) {
  // Sums of two products of 8 and 7 bits fit the 16 bits that AVX2 has for them.
  const ObserverSpec weight{.dtype = at::kQInt8, .axis = 0, .symmetric = true, .sevenBits = true};
  return {mode, {{std::nullopt, {.dtype = at::kQUInt8, .axis = std::nullopt}, weight}}, {{"", 0}}};
}

void assignSchemes(Layers& layers, const Settings& settings) {
  for (Layer& layer : layers) {
    std::string path = layer.report.path;
    while (!path.empty() && !settings.schemeByPath.contains(path)) path = parentPath(path);
    const auto found = settings.schemeByPath.find(path);
    layer.scheme = found == settings.schemeByPath.end() ? kNoScheme : found->second;
  }
}

}  // namespace jitquant
