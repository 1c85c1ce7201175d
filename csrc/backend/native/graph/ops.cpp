#include "backend/native/graph/ops.h"

namespace jitquant::native {

Value* Port::get() const {
  return index_ ? owner_->node->input(*index_) : nullptr;
}

Port& Port::operator=(Value* value) {
  std::vector<Port*>& ports = owner_->ports;
  if (value && index_) {
    owner_->node->replaceInput(*index_, value);
  } else if (value) {
    index_ = ports.size();
    ports.push_back(this);
    owner_->node->addInput(value);
  } else if (index_) {
    owner_->node->removeInput(*index_);
    std::erase(ports, this);
    index_.reset();
    for (size_t i = 0; i < ports.size(); ++i) ports[i]->index_ = i;
  }
  return *this;
}

void Formula::clear() {
  for (std::deque<Port>* ports : {&operands, &constants}) {
    for (Port& port : *ports) port = nullptr;
    ports->clear();
  }
  code = {};
}

void CachedAttentionOp::takeOver(AttentionOp& plain) {
  input = plain.input, key = plain.key, value = plain.value;
  mask = plain.mask, bias = plain.bias, secondBias = plain.secondBias;
  scale = plain.scale, isCausal = plain.isCausal;
  masking = plain.masking, fill = plain.fill;
  queryHeadsPerKey = plain.queryHeadsPerKey, mayQuantize = plain.mayQuantize;
  fusedLayers = std::move(plain.fusedLayers);
}

}  // namespace jitquant::native
