// The user's observers: scripted modules with forward, calculate_qparams and a dtype.
#pragma once

#include "ir/program.h"

namespace jitquant {

struct ObserverSpec {
  at::ScalarType dtype = at::kFloat;
  std::optional<int64_t> axis;  // if per channel
  bool symmetric = false;
  bool floatZeroPoints = false;
  bool placeholder = false;  // gathers nothing, and only says how to quantize
  bool dynamic = false;
  bool sevenBits = false;  // uses at most half of the 8-bit range
  int tableBits = 0;       // 8 or 4, if it is meant for embedding tables
};

struct QParams {
  at::Tensor scale, zeroPoint;
};

bool isObserverType(const c10::ClassType& type);

// `path` names the observer in errors.
ObserverSpec specOf(const Module& observer, const std::string& path);
QParams calculateQParams(const Module& observer, const std::string& path);

// Runs a copy of the observer on one weight.
QParams observeOnce(const Module& observer, const at::Tensor& weight, const std::string& path);

// False only if the observer's own attributes show that it saw nothing.
bool hasSeenData(const Module& observer);

}  // namespace jitquant
