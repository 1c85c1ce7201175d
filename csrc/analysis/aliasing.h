// Which values share storage with something that changes, in time linear in the graph.
//
// A write is private if nobody can see it except through the writing node's output, so that it acts like
// any op. Everything that any other write can reach is pinned: it may be neither copied nor cached.
#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace jitquant {

class Aliasing {
 public:
  // Transparent reads dequantize(quantize(x)) as x itself, like the observer that stood there.
  enum class QuantPairs { Opaque, Transparent };

  explicit Aliasing(Graph& graph, QuantPairs pairs = QuantPairs::Opaque);

  // A write that would be private if its later readers read `result` instead.
  struct NearlyPrivate {
    Node* write;
    Value* result;
    std::vector<Use> laterReaders;
  };
  // In program order. Each is judged on the graph as `visit` has left it.
  using Visitor = std::function<void(const NearlyPrivate&)>;
  static void forEachNearlyPrivate(Graph& graph, QuantPairs pairs, Visitor visit);

  bool isPinned(const Value* value) const { return pinned_.contains(value->unique()); }
  void pin(const Value* value) { pinned_.insert(value->unique()); }

  // For a value that takes the place of another.
  void inherit(const Value* old, const Value* value) {
    for (Ids* ids : {&pinned_, &written_, &stored_, &returned_}) {
      if (ids->contains(old->unique())) ids->insert(value->unique());
    }
  }

  // Whether any write, private or not, changes the value after it is made.
  bool isWritten(const Value* value) const { return written_.contains(value->unique()); }
  bool isStored(const Value* value) const { return stored_.contains(value->unique()); }
  bool isReturned(const Value* value) const { return returned_.contains(value->unique()); }

  // The writes that are not private and may change `value`.
  std::vector<Node*> writersOf(Value* value) const;

 private:
  using Values = std::vector<Value*>;
  using Edges = std::unordered_map<Value*, Values>;
  using Ids = std::unordered_set<size_t>;
  struct Write {
    Node* node;
    Value* target;
    bool containerOnly;  // such as append, which leaves the elements alone
  };

  Aliasing(QuantPairs pairs, Visitor visitor) : pairs_(pairs), visitor_(std::move(visitor)) {}

  void visit(Block* block);
  void visit(Node* node);
  void visitOperator(Node* node, const c10::FunctionSchema& schema);
  void link(Value* source, Value* alias);
  void linkAll(c10::ArrayRef<Value*> sources, c10::ArrayRef<Value*> aliases);
  std::optional<std::vector<Use>> laterReaders(Node* write) const;
  bool isPrivate(Node* write) const;
  Value* sameTensorAs(Value* value) const;
  Values reach(Values seeds, const Edges& edges,
               const std::function<bool(Value*, Value*)>& follow = {}) const;
  Values changedBy(const std::vector<Write>& writes, bool stopAtPrivate) const;
  void summarize(Graph& graph);

  QuantPairs pairs_;
  Visitor visitor_;
  Edges sources_, aliases_;
  std::vector<Write> sharedWrites_, privateWrites_;
  std::unordered_set<Value*> privateOutputs_, storedValues_;
  std::unordered_set<std::string> assignedNames_;
  Values attributeReads_;
  Ids pinned_, written_, stored_, returned_;
};

}  // namespace jitquant
