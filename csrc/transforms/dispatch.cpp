#include "transforms/dispatch.h"

#include "ir/builder.h"

namespace jitquant {
namespace {

// Reads the same submodule again, where `module` itself is out of scope.
Value* readAgain(Builder& builder, Value* module) {
  Node* node = module->node();
  return node->kind() == prim::GetAttr
             ? builder.getAttr(readAgain(builder, node->input()), node->s(attr::name))
             : module;
}

Value* repeatCall(Builder& builder, Node* call, Value* receiver) {
  Node* copy = builder.insert(call->owningGraph()->createClone(call, [](Value* value) { return value; }));
  copy->replaceInput(0, receiver);
  return copy->output();
}

std::vector<std::string> childNames(const Module& container) {
  std::vector<std::string> names;
  for (const auto& child : container.named_children()) names.push_back(child.name);
  return names;
}

// Halving keeps the nesting shallow however many submodules there are.
Value* callByPosition(Builder& builder, Node* call, Value* container, c10::ArrayRef<std::string> names,
                      int64_t first, Value* position) {
  if (names.size() == 1) return repeatCall(builder, call, builder.getAttr(container, names[0]));
  const int64_t half = std::ssize(names) / 2;
  return builder
      .select(
          builder.call("aten::lt", {position, first + half}, c10::BoolType::get()),
          [&](Builder& arm) {
            return callByPosition(arm, call, container, names.slice(0, half), first, position);
          },
          [&](Builder& arm) {
            return callByPosition(arm, call, container, names.slice(half), first + half, position);
          })
      ->setType(call->output()->type());
}

// Both lookups throw for a key or an index that names no submodule, as the container does.
Value* positionOf(Builder& builder, Value* key, const std::vector<std::string>& names) {
  if (key->type()->kind() == c10::TypeKind::StringType) {
    return builder.call("aten::index", {IValue(names), key}, c10::IntType::get());
  }
  std::vector<int64_t> positions(names.size());
  std::iota(positions.begin(), positions.end(), 0);
  return builder.call("aten::__getitem__", {positions, key}, c10::IntType::get());
}

}  // namespace

bool canDispatch(Node* call, StaticValues& statics) {
  Value* receiver = call->input(0);
  Node* choice = receiver->node();
  if (choice->kind() == prim::ModuleContainerIndex) {
    const auto container = statics.module(choice->input(0));
    return container && !childNames(*container).empty();
  }
  return choice->kind() == prim::If && std::ranges::all_of(choice->blocks(), [&](Block* arm) {
           return statics.module(arm->outputs()[receiver->offset()]).has_value();
         });
}

void dispatch(Node* call, StaticValues& statics) {
  Value* receiver = call->input(0);
  Node* choice = receiver->node();
  Builder builder = Builder::before(call);
  Value* result = nullptr;
  if (choice->kind() == prim::If) {
    const auto callFrom = [&](size_t arm) {
      return [&, arm](Builder& inner) {
        return repeatCall(inner, call,
                          readAgain(inner, choice->blocks()[arm]->outputs()[receiver->offset()]));
      };
    };
    result = builder.select(choice->input(), callFrom(0), callFrom(1));
  } else {
    const auto names = childNames(*statics.module(choice->input(0)));
    result = callByPosition(builder, call, choice->input(0), names, 0,
                            positionOf(builder, choice->input(1), names));
  }
  call->output()->replaceAllUsesWith(result);
  call->destroy();
}

void replaceByLinear(Node* call) {
  call->output()->replaceAllUsesWith(
      Builder::before(call).call("aten::linear", {call->input(1), call->input(2), call->input(3)}));
  call->destroy();
}

}  // namespace jitquant
