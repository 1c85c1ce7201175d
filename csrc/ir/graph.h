// Names and small queries that every pass uses.
#pragma once

#include <jitquant/types.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/ir.h>

namespace jitquant {

using c10::IValue;
using c10::Symbol;
using c10::TypePtr;
using torch::jit::Block;
using torch::jit::Graph;
using torch::jit::Module;
using torch::jit::Node;
using torch::jit::Use;
using torch::jit::Value;
namespace aten = c10::aten;
namespace attr = c10::attr;
namespace prim = c10::prim;

constexpr size_t kMaxNesting = 200;

// Why a rewrite declines; empty if it may go ahead.
using Reason = std::optional<std::string>;

template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(c10::str(parts...));
}

// The last line of an error from libtorch or the interpreter, without its traceback.
std::string gist(const std::exception& error);

// A snapshot in program order, each node before the nodes of its blocks.
std::vector<Node*> allNodes(Block* block);
inline std::vector<Node*> allNodes(Graph& graph) {
  return allNodes(graph.block());
}

bool is(const Node* node, std::string_view kind);
bool isAnyOf(const Node* node, std::initializer_list<std::string_view> kinds);
bool isTensor(const Value* value);
bool isModule(const Value* value);

// Whether the node's schema says that it writes to an argument.
bool isInPlace(Node* node);

inline Value* valueOf(const Use& use) {
  return use.user->input(use.offset);
}

// The node that uses `value`, if there is exactly one use.
Node* soleUser(Value* value);

// The output of an `if` that this use returns from one of its arms; else null.
Value* branchOutputOf(const Use& use);

// Whether the outputs of `definition` can be read at `user`.
bool dominates(Node* definition, Node* user);

// The argument with this name in the node's schema, or null.
Value* argument(Node* node, std::string_view name);

// The function that a CallFunction, or a CallMethod on a class, runs; else null.
torch::jit::GraphFunction* calleeOf(Node* call);

// Whether `call` is a CallFunction of this function, given without `__torch__.` or mangling.
bool callsFunction(Node* call, std::string_view qualifiedName);

// The path of the submodule that a node came from; empty for the root.
std::string pathOf(Node* node);
// That of the submodule with the attribute which a value is computed from.
std::string ownerPathOf(Value* value);
torch::jit::ScopePtr scopeFor(const std::string& path);
std::string joinPath(const std::string& parent, const std::string& child);
std::string parentPath(const std::string& path);
std::string describePath(const std::string& path);

// The qualified name of the op, without the underscore of an in-place twin.
std::string functionalName(Node* node);

// Replaces an in-place op by its twin that makes a new tensor, and returns the node that stands there.
Node* makeFunctional(Node* node);

// Replaces the node by one of another kind on the same inputs, and returns that.
Node* changeKind(Node* node, const std::string& kind);

// Moves the nodes of one arm in front of the `if`, and removes the `if`.
void keepBranch(Node* branch, Block* arm);

// Linear in the size of the graph, as it asks no alias questions.
void removeDeadCode(Graph& graph);

void removeIfUnused(Node* node);

// Replaces each use of `value` that exists now by what `make` returns, which may itself use `value`.
Value* interpose(Value* value, const std::function<Value*()>& make);

// Points the readers of the node's only output at `value`, and destroys the node.
void replaceNode(Node* node, Value* value);

// Passes what goes into a tuple straight to the nodes that take it out. Returns whether `reader` is one.
bool forwardTupleElements(Node* reader);

}  // namespace jitquant
