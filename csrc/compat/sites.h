// Finds the observer calls in a module that torch's prepare steps made. Nothing is changed.
#pragma once

#include "ir/program.h"

namespace jitquant {

enum class Role { Activation, Weight, Table, Indices };

struct Instance {
  std::string path;
  Module module;
};

// One observer call. It stands for that call in every instance of its class.
struct Site {
  Node* call = nullptr;
  std::string observer;  // the attribute's name
  Role role = Role::Activation;
};

struct ObservedMethod {
  Method method;  // with a copy of the graph, which the sites point into
  std::vector<Site> sites;
};

struct ObservedClass {
  c10::ClassTypePtr type;
  std::vector<Instance> instances;  // called or not
  std::vector<ObservedMethod> methods;
};

bool isObserverCall(Node* node);
bool hasTorchObservers(const Module& root);

// The classes of all methods that `method` reaches, the root's first, with `method` as its first method.
std::vector<ObservedClass> findSites(const Module& root, const std::string& method);

// The value that each site observes in one instance; empty where it is not the same at each call.
std::vector<std::optional<at::Tensor>> observedWeights(const ObservedMethod& method, const Module& instance);

}  // namespace jitquant
