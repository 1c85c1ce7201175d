// Rewrites of weights must agree wherever a weight is used, or the file would hold it twice.
#pragma once

#include <map>
#include <numeric>
#include <vector>

namespace jitquant {

// Parts the items into groups, such that any two items with a key in common are in one group. Groups and
// their members are in the items' order.
template <typename Item, typename KeysOf>
std::vector<std::vector<Item>> groupsSharingKeys(const std::vector<Item>& items, const KeysOf& keysOf) {
  std::vector<size_t> parents(items.size());
  std::iota(parents.begin(), parents.end(), 0);
  const auto rootOf = [&](size_t i) {
    while (parents[i] != i) i = parents[i] = parents[parents[i]];
    return i;
  };
  std::map<typename std::invoke_result_t<KeysOf, Item>::value_type, size_t> firstHolders;
  for (size_t i = 0; i < items.size(); ++i) {
    for (const auto& key : keysOf(items[i])) {
      const size_t a = rootOf(i), b = rootOf(firstHolders.try_emplace(key, i).first->second);
      parents[std::max(a, b)] = std::min(a, b);
    }
  }
  std::map<size_t, std::vector<Item>> byRoot;
  for (size_t i = 0; i < items.size(); ++i) byRoot[rootOf(i)].push_back(items[i]);
  std::vector<std::vector<Item>> groups;
  for (auto& [root, group] : byRoot) groups.push_back(std::move(group));
  return groups;
}

}  // namespace jitquant
