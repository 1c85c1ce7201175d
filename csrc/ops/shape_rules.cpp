#include "ops/shape_rules.h"

#include "ops/conv.h"
#include "ops/einsum.h"
#include "ops/guards.h"
#include "ops/table.h"

namespace jitquant {
namespace {

using Known = std::optional<Extents>;

std::optional<size_t> indexIn(size_t rank, std::optional<int64_t> dim) {
  const auto count = static_cast<int64_t>(rank);
  return dim && *dim >= -count && *dim < count ? std::optional<size_t>((*dim + count) % count) : std::nullopt;
}

// The position of the dimension that an argument names. `spare` counts the dimensions that the op adds.
std::optional<size_t> dimIn(const Known& extents, Value* dim, Shapes& shapes, size_t spare = 0) {
  return extents ? indexIn(extents->size() + spare, wholeNumber(dim, shapes)) : std::nullopt;
}

// A list of sizes whose length is known. An element is empty if it may be negative.
using SizeList = std::vector<std::optional<Extent>>;

std::optional<SizeList> sizesIn(Value* list, Shapes& shapes) {
  if (!list || list->type()->kind() != c10::TypeKind::ListType) return std::nullopt;
  SizeList sizes;
  Node* source = list->node();
  if (const auto numbers = wholeNumbers(list, shapes)) {
    for (const int64_t size : *numbers)
      sizes.push_back(size >= 0 ? std::optional(Extent{size}) : std::nullopt);
  } else if (shapes.aliasing.isWritten(list)) {
    return std::nullopt;
  } else if (source->kind() == prim::ListConstruct) {
    for (Value* size : source->inputs()) sizes.push_back(shapes.extentOf(size));
  } else if (const Known extents = is(source, "aten::size") ? shapes.extentsOf(source->input(0)) : Known()) {
    sizes.assign(extents->begin(), extents->end());
  } else {
    return std::nullopt;
  }
  return sizes;
}

bool isMinusOne(Value* list, size_t index, Shapes& shapes) {
  if (const auto numbers = wholeNumbers(list, shapes)) return (*numbers)[index] == -1;
  return list->node()->kind() == prim::ListConstruct && wholeNumber(list->node()->input(index), shapes) == -1;
}

// The sizes that a view of `whole` elements gets from a list, in which one may be -1.
Known resolveSizes(Value* list, const std::optional<Extent>& whole, Shapes& shapes) {
  const auto sizes = sizesIn(list, shapes);
  if (!sizes) return std::nullopt;
  Extents extents;
  for (const auto& size : *sizes) extents.push_back(size.value_or(Extent()));
  const Extent others = productOf(extents);
  const bool isDetermined = whole && std::ranges::count(*sizes, std::optional<Extent>()) == 1;
  for (size_t i = 0; i < sizes->size(); ++i) {
    if ((*sizes)[i]) continue;
    // With a size of zero among the others any size would do, and only -1 raises.
    if (!isDetermined || !isMinusOne(list, i, shapes)) {
      extents[i] = shapes.unknown();
    } else {
      extents[i] = whole->dividedBy(others).value_or(shapes.functionOf("floordiv", {*whole, others}));
    }
  }
  return extents;
}

Known broadcastExtents(const Known& first, const Known& second, Shapes& shapes) {
  if (!first || !second) return std::nullopt;
  if (first->size() < second->size()) return broadcastExtents(second, first, shapes);
  Extents result = *first;
  for (size_t i = 0; i < second->size(); ++i) {
    Extent& own = result[result.size() - second->size() + i];
    const Extent& other = (*second)[i];
    if (own == other || other == Extent()) continue;
    own = own == Extent() || other.number() ? other
          : own.number()                    ? own
                                            : shapes.functionOf("broadcast", {own, other});
  }
  return result;
}

// The rules.

Known likeFirst(Node* node, Shapes& shapes) {
  return shapes.extentsOf(node->input(0));
}

Known likeSecond(Node* node, Shapes& shapes) {
  return shapes.extentsOf(node->input(1));
}

Known likeIndex(Node* node, Shapes& shapes) {
  return shapes.extentsOf(argument(node, "index"));
}

Known broadcastOperands(Node* node, Shapes& shapes) {
  Known result = Extents();
  std::vector<Value*> open;
  for (Value* input : node->inputs()) {
    if (!c10::TensorType::get()->isSubtypeOf(*input->type())) continue;
    const Known extents = shapes.extentsOf(input);
    extents ? void(result = broadcastExtents(result, extents, shapes)) : open.push_back(input);
  }
  // A convolution may or may not have a batch, which makes no difference beside an operand that has one.
  for (Value* input : open) {
    const auto conv = shapes.aliasing.isPinned(input) ? std::nullopt : convOf(input->node(), shapes.statics);
    if (!conv || std::ssize(*result) < conv->dims + 2) return std::nullopt;
    Extents extents{shapes.unknown()};
    for (int64_t dim = -conv->dims - 1; dim < 0; ++dim) extents.push_back(shapes.sizeOf(input, dim));
    result = broadcastExtents(result, extents, shapes);
  }
  return result;
}

Known reshaped(Node* node, Shapes& shapes) {
  const Known input = likeFirst(node, shapes);
  return resolveSizes(node->input(1), input ? std::optional(productOf(*input)) : std::nullopt, shapes);
}

Known expanded(Node* node, Shapes& shapes) {
  const auto sizes = sizesIn(node->input(1), shapes);
  if (!sizes) return std::nullopt;
  Extents extents;
  for (size_t i = 0; i < sizes->size(); ++i) {
    const int64_t fromEnd = static_cast<int64_t>(i) - std::ssize(*sizes);
    extents.push_back((*sizes)[i]                             ? *(*sizes)[i]
                      : isMinusOne(node->input(1), i, shapes) ? shapes.sizeOf(node->input(0), fromEnd)
                                                              : shapes.unknown());
  }
  return extents;
}

Known repeated(Node* node, Shapes& shapes) {
  Known extents = resolveSizes(node->input(1), std::nullopt, shapes);
  const Known input = likeFirst(node, shapes);
  for (size_t back = 1; extents && back <= extents->size(); ++back) {
    Extent& extent = (*extents)[extents->size() - back];
    extent = !input                  ? shapes.unknown()
             : back <= input->size() ? extent * (*input)[input->size() - back]
                                     : extent;
  }
  return extents;
}

Known fromSizeArgument(Node* node, Shapes& shapes) {
  return resolveSizes(argument(node, "size"), std::nullopt, shapes);
}

Known counted(Node* node, Shapes& shapes) {
  const auto end = argument(node, "start") ? std::nullopt : shapes.extentOf(node->input(0));
  return Extents{end.value_or(shapes.unknown())};
}

Known permuted(Node* node, Shapes& shapes) {
  const auto order = wholeNumbers(node->input(1), shapes);
  if (!order) return std::nullopt;
  const Extents input = shapes.extentsAtRank(node->input(0), std::ssize(*order));
  Extents extents;
  for (const int64_t dim : *order) {
    const auto index = indexIn(input.size(), dim);
    extents.push_back(index ? input[*index] : shapes.unknown());
  }
  return extents;
}

Known transposed(Node* node, Shapes& shapes) {
  Known extents = likeFirst(node, shapes);
  if (extents && node->inputs().size() == 1) {  // t and mT
    if (extents->size() >= 2) std::swap(extents->back(), extents->end()[-2]);
    return extents;
  }
  const auto first = extents ? dimIn(extents, node->input(1), shapes) : std::nullopt;
  const auto second = first ? dimIn(extents, node->input(2), shapes) : std::nullopt;
  if (!second) return std::nullopt;
  std::swap((*extents)[*first], (*extents)[*second]);
  return extents;
}

// Replaces the dimension in the argument `dim` by what `change` makes of its size.
Known withDim(Node* node, Shapes& shapes, const std::function<Known(const Extent&)>& change) {
  Known extents = likeFirst(node, shapes);
  const auto dim = dimIn(extents, argument(node, "dim"), shapes);
  const Known replacement = dim ? change((*extents)[*dim]) : std::nullopt;
  if (!replacement) return std::nullopt;
  const auto at = extents->erase(extents->begin() + static_cast<int64_t>(*dim));
  extents->insert(at, replacement->begin(), replacement->end());
  return extents;
}

Known unsqueezed(Node* node, Shapes& shapes) {
  Known extents = likeFirst(node, shapes);
  const auto dim = dimIn(extents, node->input(1), shapes, 1);
  if (!dim) return std::nullopt;
  extents->insert(extents->begin() + static_cast<int64_t>(*dim), Extent());
  return extents;
}

// A dimension whose size may or may not be 1 leaves the rank open.
Known squeezed(Node* node, Shapes& shapes) {
  return withDim(node, shapes, [](const Extent& size) {
    return size == Extent() ? Extents() : size.factor != 1 ? Extents{size} : Known();
  });
}

Known selected(Node* node, Shapes& shapes) {
  return withDim(node, shapes, [](const Extent&) { return Extents(); });
}

Known withOtherLength(Node* node, Shapes& shapes) {
  return withDim(node, shapes, [&](const Extent&) {
    Value* length = argument(node, "length");
    return Extents{(length ? shapes.extentOf(length) : std::nullopt).value_or(shapes.unknown())};
  });
}

Known sliced(Node* node, Shapes& shapes) {
  return withDim(node, shapes, [&](const Extent& size) -> Extents {
    const auto [start, end, step] = boundsOfSlice(node, shapes);
    if (start == 0 && step == 1 && (end == SliceBounds::kOpenEnd || shapes.extentOf(node->input(3)) == size))
      return {size};
    if (!start || !end || !step || *step < 1) return {shapes.unknown()};
    if (!size.number()) return {shapes.functionOf(c10::str("slice ", *start, " ", *end, " ", *step), {size})};
    const auto place = [&](int64_t at) {
      return std::clamp<int64_t>(at < 0 ? at + size.factor : at, 0, size.factor);
    };
    const int64_t span = place(*end) - place(*start);
    return {{span > 0 ? (span - 1) / *step + 1 : 0}};
  });
}

Known halved(Node* node, Shapes& shapes) {
  return withDim(node, shapes,
                 [&](const Extent& size) { return Extents{size.dividedBy({2}).value_or(shapes.unknown())}; });
}

Known unflattened(Node* node, Shapes& shapes) {
  return withDim(node, shapes,
                 [&](const Extent& size) { return resolveSizes(node->input(2), size, shapes); });
}

Known flattened(Node* node, Shapes& shapes) {
  if (node->inputs().size() != 3) return std::nullopt;
  Known extents = likeFirst(node, shapes);
  const auto start = wholeNumber(node->input(1), shapes);
  if (!extents && start >= 0 && start < kMaxRank && wholeNumber(node->input(2), shapes) == -1) {
    extents.emplace();
    for (int64_t dim = 0; dim < *start; ++dim) extents->push_back(shapes.sizeOf(node->input(0), dim));
    extents->push_back(shapes.unknown());
    return extents;
  }
  const auto first = dimIn(extents, node->input(1), shapes), last = dimIn(extents, node->input(2), shapes);
  if (!first || !last || *last < *first) return std::nullopt;
  const auto begin = extents->begin() + static_cast<int64_t>(*first),
             end = extents->begin() + static_cast<int64_t>(*last) + 1;
  *begin = productOf({begin, end});
  extents->erase(begin + 1, end);
  return extents;
}

Known reduced(Node* node, Shapes& shapes) {
  Value *dimArgument = argument(node, "dim"), *keepArgument = argument(node, "keepdim");
  if (argument(node, "other")) return broadcastOperands(node, shapes);  // max and min of two tensors
  const auto keeps = keepArgument ? wholeNumber(keepArgument, shapes) : 0;
  if (!dimArgument || dimArgument->mustBeNone()) return keeps == 0 ? Extents() : Known();
  const Known input = likeFirst(node, shapes);
  const auto dims = wholeNumbers(dimArgument, shapes);
  if (!input || !keeps || !dims || dims->empty()) return std::nullopt;
  Extents extents;
  for (size_t i = 0; i < input->size(); ++i) {
    const bool isReduced =
        std::ranges::any_of(*dims, [&](int64_t dim) { return indexIn(input->size(), dim) == i; });
    if (!isReduced || *keeps) extents.push_back(isReduced ? Extent() : (*input)[i]);
  }
  return extents;
}

Known padded(Node* node, Shapes& shapes) {
  Known extents = likeFirst(node, shapes);
  const auto amounts = sizesIn(node->input(1), shapes);
  if (!extents || !amounts || amounts->size() > 2 * extents->size()) return std::nullopt;
  for (size_t i = 0; i + 1 < amounts->size(); i += 2) {
    Extent& size = (*extents)[extents->size() - 1 - i / 2];
    const auto &before = (*amounts)[i], &after = (*amounts)[i + 1];
    if (before == Extent{0} && after == Extent{0}) continue;
    size = before && after ? shapes.functionOf("pad", {size, *before, *after}) : shapes.unknown();
  }
  return extents;
}

// Pools and resizing, whose names end in their number of spatial dimensions.
Known resampled(Node* node, Shapes& shapes) {
  const std::string name = plainOpName(node);
  const int64_t dims = name[name.find_first_of("123")] - '0';
  Known extents = name.find("upsample") != name.npos ? shapes.extentsAtRank(node->input(0), dims + 2)
                                                     : likeFirst(node, shapes);
  if (!extents || std::ssize(*extents) <= dims) return std::nullopt;
  const auto sizes = sizesIn(argument(node, "output_size"), shapes);
  for (int64_t d = 0; d < dims; ++d)
    extents->end()[d - dims] =
        sizes && std::ssize(*sizes) == dims && (*sizes)[d] ? *(*sizes)[d] : shapes.unknown();
  return extents;
}

Known pixelsShuffled(Node* node, Shapes& shapes) {
  Known extents = likeFirst(node, shapes);
  const auto factor = shapes.extentOf(node->input(1));
  if (!extents || extents->size() < 3 || !factor) return std::nullopt;
  if (!is(node, "aten::pixel_shuffle")) {  // pixel_unshuffle gives an empty tensor back as it is
    std::generate(extents->end() - 3, extents->end(), [&] { return shapes.unknown(); });
    return extents;
  }
  extents->end()[-3] = extents->end()[-3].dividedBy(*factor * *factor).value_or(shapes.unknown());
  for (const int64_t dim : {-2, -1}) extents->end()[dim] = extents->end()[dim] * *factor;
  return extents;
}

Known concatenated(Node* node, Shapes& shapes) {
  const auto parts = elementsOf(node->input(0));
  Known result;
  // cat passes over an empty vector, whatever its other parts are.
  for (Value* part : parts.value_or(std::vector<Value*>())) {
    if (!result && shapes.rankOf(part) > 1) result = shapes.extentsOf(part);
  }
  const auto dim = dimIn(result, node->input(1), shapes);
  if (!dim) return std::nullopt;
  std::optional<int64_t> total = 0;
  for (Value* part : *parts) {
    const Known extents = shapes.extentsOf(part);
    const bool isKnown = total && extents && extents->size() == result->size() && (*extents)[*dim].number();
    total = isKnown ? std::optional(*total + (*extents)[*dim].factor) : std::nullopt;
  }
  (*result)[*dim] = total ? Extent{*total} : shapes.unknown();
  return result;
}

Known stacked(Node* node, Shapes& shapes) {
  const auto parts = elementsOf(node->input(0));
  for (Value* part : parts.value_or(std::vector<Value*>())) {
    Known extents = shapes.extentsOf(part);
    const auto dim = dimIn(extents, node->input(1), shapes, 1);
    if (!dim) continue;
    extents->insert(extents->begin() + static_cast<int64_t>(*dim), {std::ssize(*parts)});
    return extents;
  }
  return std::nullopt;
}

// Only integer indices that stand side by side, as a mask takes as many dimensions as it has.
Known indexed(Node* node, Shapes& shapes) {
  Known extents = likeFirst(node, shapes), picked = Extents();
  const auto indices = elementsOf(node->input(1));
  if (!extents || !indices || indices->size() > extents->size()) return std::nullopt;
  const auto first = std::ranges::find_if_not(*indices, &Value::mustBeNone);
  for (auto index = first; index != indices->end(); ++index) {
    if (shapes.dtypeOf(*index) != at::kLong) return std::nullopt;
    picked = broadcastExtents(picked, shapes.extentsOf(*index), shapes);
  }
  if (!picked) return std::nullopt;
  const auto at =
      extents->erase(extents->begin() + (first - indices->begin()), extents->begin() + std::ssize(*indices));
  extents->insert(at, picked->begin(), picked->end());
  return extents;
}

Known multiplied(Node* node, Shapes& shapes) {
  const int64_t rank = is(node, "aten::bmm") ? 3 : is(node, "aten::mm") ? 2 : 0;
  Known left = rank ? shapes.extentsAtRank(node->input(0), rank) : likeFirst(node, shapes);
  Known right = rank ? shapes.extentsAtRank(node->input(1), rank) : likeSecond(node, shapes);
  if (!left || !right || left->size() < 2 || right->size() < 2) return std::nullopt;
  if (rank) {
    left->back() = right->back();
    return left;
  }
  left->back() = right->end()[-2] = Extent();
  return broadcastExtents(left, right, shapes);
}

Known contracted(Node* node, Shapes& shapes) {
  const auto product = parseEinsum(node, shapes.statics);
  if (!product || product->ofResult.hasEllipsis) return std::nullopt;
  const auto extentsIn = [&](Value* operand, const Subscripts& subscripts) {
    Extents extents;
    for (const char label : product->ofResult.labels)
      extents.push_back(subscripts.has(label) ? sizeAtLabel(operand, subscripts, label, shapes) : Extent());
    return extents;
  };
  return broadcastExtents(extentsIn(product->left, product->ofLeft),
                          extentsIn(product->right, product->ofRight), shapes);
}

// Its heads may be grouped, and its keys may broadcast too.
Known attended(Node* node, Shapes& shapes) {
  Known extents = likeFirst(node, shapes);
  const Known keys = likeSecond(node, shapes), values = shapes.extentsOf(node->input(2));
  if (!extents || !keys || !values || std::min(extents->size(), values->size()) < 2 ||
      std::max(keys->size(), values->size()) > extents->size())
    return std::nullopt;
  for (size_t i = 0; i + 2 < extents->size(); ++i) {
    const auto agrees = [&](const Extents& other) {
      return other.size() == extents->size() && other[i] == (*extents)[i];
    };
    if (!agrees(*keys) || !agrees(*values)) (*extents)[i] = shapes.unknown();
  }
  extents->back() = values->back();
  return extents;
}

Known convolved(Node* node, const Conv& conv, Shapes& shapes) {
  Known extents =
      conv.batched ? shapes.extentsAtRank(node->input(0), conv.dims + 2) : likeFirst(node, shapes);
  if (!extents || std::ssize(*extents) <= conv.dims) return std::nullopt;
  extents->end()[-conv.dims - 1] = {conv.outputChannels};
  for (int64_t d = 0; d < conv.dims; ++d) {
    Extent& size = extents->end()[d - conv.dims];
    if (conv.transposed || !conv.paddingMode.empty()) {
      size = shapes.unknown();
    } else if (const int64_t slack = 2 * conv.padding[d] - conv.dilation[d] * (conv.window[d] - 1);
               slack != 0 || conv.stride[d] != 1) {
      size = shapes.functionOf(c10::str("conv ", slack, " ", conv.stride[d]), {size});
    }
  }
  return extents;
}

Known ofLayer(Node* node, Shapes& shapes) {
  if (const auto conv = convOf(node, shapes.statics)) return convolved(node, *conv, shapes);
  const Op& op = *opOf(node);
  if (op.family != Family::Linear && op.family != Family::Embedding) return std::nullopt;
  const bool isLinear = op.family == Family::Linear;
  const Known weight = shapes.extentsOf(floatWeight(node->input(op.weights[0])));
  Known extents = shapes.extentsOf(node->input(isLinear ? 0 : 1));
  if (!weight || weight->size() != 2 || !extents || (isLinear && extents->empty())) return std::nullopt;
  if (isLinear) extents->pop_back();
  extents->push_back((*weight)[isLinear ? 0 : 1]);
  return extents;
}

using SizeRule = Known (*)(Node*, Shapes&);

SizeRule sizeRuleOf(Node* node) {
  static const auto table = [] {
    std::unordered_map<std::string, SizeRule> rules;
    const auto rows = [&](SizeRule rule, std::initializer_list<const char*> names) {
      for (const char* name : names) rules.emplace(name, rule);
    };
    // clang-format off
    rows(likeFirst,
         {"abs", "batch_norm", "bitwise_not", "ceil", "celu", "channel_shuffle", "clone", "contiguous", "cos", "cumsum",
          "detach", "dropout", "elu", "erf", "exp", "expm1", "feature_dropout", "flip", "floor", "full_like", "gelu",
          "group_norm", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "instance_norm", "layer_norm",
          "leaky_relu", "log", "log1p", "log_sigmoid", "log_softmax", "logical_not", "mish", "neg", "ones_like",
          "prelu", "reciprocal", "relu", "relu6", "rms_norm", "roll", "round", "rsqrt", "selu", "sigmoid", "sign",
          "silu", "sin", "softmax", "softplus", "sqrt", "square", "tanh", "threshold", "to", "tril", "triu",
          "type_as", "zeros_like"});
    rows(broadcastOperands,
         {"__and__", "__or__", "add", "addcdiv", "addcmul", "clamp", "clamp_max", "clamp_min", "clip", "div", "eq",
          "floor_divide", "ge", "gt", "le", "lerp", "logical_and", "logical_or", "lt", "masked_fill", "maximum",
          "minimum", "mul", "ne", "pow", "remainder", "rsub", "sub", "true_divide", "where"});
    rows(reduced, {"amax", "amin", "linalg_vector_norm", "logsumexp", "max", "mean", "min", "norm", "std", "sum", "var"});
    rows(padded,
         {"constant_pad_nd", "pad", "reflection_pad1d", "reflection_pad2d", "reflection_pad3d", "replication_pad1d",
          "replication_pad2d", "replication_pad3d"});
    rows(resampled,
         {"adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
          "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d", "max_pool1d",
          "max_pool2d", "max_pool3d", "upsample_bicubic2d", "upsample_bilinear2d", "upsample_linear1d",
          "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_trilinear3d",
          "_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa", "_upsample_nearest_exact1d",
          "_upsample_nearest_exact2d", "_upsample_nearest_exact3d"});
    rows(fromSizeArgument, {"empty", "full", "new_empty", "new_full", "new_ones", "new_zeros", "ones", "zeros"});
    rows(likeSecond, {"expand_as", "reshape_as", "view_as"});
    rows(reshaped, {"reshape", "view"});
    rows(transposed, {"mT", "swapaxes", "t", "transpose"});
    rows(withOtherLength, {"index_select", "narrow", "repeat_interleave"});
    rows(pixelsShuffled, {"pixel_shuffle", "pixel_unshuffle"});
    rows(concatenated, {"cat", "concat", "concatenate"});
    rows(multiplied, {"bmm", "matmul", "mm"});
    rules.insert({{"arange", counted}, {"einsum", contracted}, {"expand", expanded}, {"flatten", flattened}, {"gather", likeIndex},
                  {"glu", halved}, {"index", indexed}, {"permute", permuted}, {"repeat", repeated},
                  {"scaled_dot_product_attention", attended}, {"select", selected}, {"slice", sliced},
                  {"squeeze", squeezed}, {"stack", stacked}, {"unflatten", unflattened}, {"unsqueeze", unsqueezed}});
    // clang-format on
    return rules;
  }();
  const auto found = table.find(plainOpName(node));
  return found == table.end() || node->inputs().empty() ? nullptr : found->second;
}

}  // namespace

std::optional<int64_t> wholeNumber(Value* value, Shapes& shapes) {
  const auto known = value && !shapes.statics.isLate(value) ? shapes.statics.get(value) : std::nullopt;
  if (known && known->isBool()) return known->toBool();
  return known && known->isInt() ? std::optional(known->toInt()) : std::nullopt;
}

std::optional<std::vector<int64_t>> wholeNumbers(Value* value, Shapes& shapes) {
  return value && !shapes.statics.isLate(value) ? shapes.statics.ints(value) : std::nullopt;
}

std::optional<std::vector<Value*>> elementsOf(Value* list) {
  return list->node()->kind() == prim::ListConstruct && soleUser(list)
             ? std::optional(list->node()->inputs().vec())
             : std::nullopt;
}

SliceBounds boundsOfSlice(Node* slice, Shapes& shapes) {
  return {slice->input(2)->mustBeNone() ? 0 : wholeNumber(slice->input(2), shapes),
          slice->input(3)->mustBeNone() ? SliceBounds::kOpenEnd : wholeNumber(slice->input(3), shapes),
          wholeNumber(slice->input(4), shapes)};
}

std::string plainOpName(Node* node) {
  if (!node->kind().is_aten() || !node->maybeSchema()) return "";
  const std::string name = functionalName(node);
  return isInPlace(node) && is(node, name) ? "" : name.substr(std::string_view("aten::").size());
}

bool keepsSizes(Node* node) {
  return sizeRuleOf(node) == likeFirst && isTensor(node->input(0));
}

bool broadcasts(Node* node) {
  return sizeRuleOf(node) == broadcastOperands;
}

std::optional<Extents> inferExtents(Node* node, Shapes& shapes) {
  if (hasRule(node, Rule::Weighted)) return ofLayer(node, shapes);
  if (node->kind() == prim::NumToTensor) return Extents();
  const SizeRule rule = sizeRuleOf(node);
  return rule ? rule(node, shapes) : std::nullopt;
}

std::optional<Extents> inferPart(Node* split, int64_t index, std::optional<int64_t> count, Shapes& shapes) {
  if (is(split, "aten::unbind")) return selected(split, shapes);
  if (split->kind() == prim::ConstantChunk) {
    Known extents = likeFirst(split, shapes);
    const auto dim = extents ? indexIn(extents->size(), split->i(attr::dim)) : std::nullopt;
    if (!dim) return std::nullopt;
    (*extents)[*dim] = (*extents)[*dim].dividedBy({split->i(attr::chunks)}).value_or(shapes.unknown());
    return extents;
  }
  return withDim(split, shapes, [&](const Extent& whole) -> Extents {
    Value* cut = split->input(1);
    const auto number = cut->type()->kind() == c10::TypeKind::IntType ? shapes.extentOf(cut) : std::nullopt;
    if (!isAnyOf(split,
                 {"aten::split", "aten::split_with_sizes", "aten::unsafe_split"}))  // `cut` counts the parts
      return {(number ? whole.dividedBy(*number) : std::nullopt).value_or(shapes.unknown())};
    if (const auto sizes = sizesIn(cut, shapes); sizes && index >= 0 && index < std::ssize(*sizes))
      return {(*sizes)[index].value_or(shapes.unknown())};
    const bool isFull =
        number && ((count && index + 1 < *count) || (whole.number() > 0 && whole.dividedBy(*number)));
    return {isFull ? *number : shapes.unknown()};
  });
}

}  // namespace jitquant
