#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/operators/calls.h"
#include "runtime/operators/stacked.h"

namespace jitquant::runtime {
namespace {

// With fewer queries or keys, quantizing them costs more than int8 GEMMs save.
constexpr int64_t kMinInt8Length = 128;
constexpr int64_t kMaxInt8Width = 1024;

// Returns how many query heads share each of these, and widens `heads` by them.
int64_t shareHeads(Sizes& heads, const Stacked& shared, const Stacked& query, int64_t repeats) {
  Sizes own = copyOf(shared.outer());
  if (repeats != 1) {
    check(repeats >= 0 && !own.empty() && !query.outer().empty() && own.back() > 0,
          "grouped heads need a dimension of heads");
    check(repeats != 0 || query.size(-3) % own.back() == 0,
          "the number of key and value heads must divide the number of query heads");
    if (repeats == 0) repeats = query.size(-3) / own.back();
    own.back() = productOf(std::array{own.back(), repeats});
  }
  broadcast(heads, own);
  return repeats;
}

Stacked termOf(Context& context, Masking masking, const Tensor& term) {
  if (masking == Masking::Fill) checkDtype(term, DType::Bool, "the mask");
  if (term.dtype == DType::Bool) return {term, 2};
  return {
      asFloats(context, term, "the mask", masking == Masking::Add ? Accepts::Promoted : Accepts::Autocast),
      2};
}

// Unless it is to be contiguous, the heads of a position lie side by side, as the next layer wants them.
Tensor allocateAttention(Context& context, Sizes sizes, bool isContiguous) {
  Sizes order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  if (!isContiguous && sizes.size() >= 4) std::swap(order.end()[-3], order.end()[-2]);
  return context.allocate(sizes, denseStrides(sizes, order), DType::Float);
}

}  // namespace

Results calls::attention(Context& context, Arguments& arguments) {
  const Stacked q = Stacked::ofRows(context, arguments.tensor(), 2, "the query"),
                k = Stacked::ofRows(context, arguments.tensor(), 2, "the key"),
                v = Stacked::ofRows(context, arguments.tensor(), 2, "the value");
  const OptionalTensor mask = arguments.optionalTensor();
  const auto masking = arguments.choice<Masking>("masking");
  AttentionParams params{.keyWidth = q.size(-1),
                         .valueWidth = v.size(-1),
                         .maskedRowsGiveZeros = masking == Masking::Fused,
                         .fill = arguments.real()};
  params.scale = static_cast<float>(
      arguments.optional<double>().value_or(1 / std::sqrt(static_cast<double>(params.keyWidth))));
  params.isCausal = arguments.flag();
  const int64_t repeats = arguments.integer();
  const bool mayUseInt8 = arguments.flag();
  const std::array<std::pair<OptionalTensor, Masking>, kMaxScoreTerms> given{
      {{arguments.optionalTensor(), Masking::Add},
       {arguments.optionalTensor(), Masking::Add},
       {mask, masking}}};

  Sizes heads = copyOf(q.outer()), scores{q.size(-2), k.size(-2)};
  const int64_t keyRepeats = shareHeads(heads, k, q, repeats),
                valueRepeats = shareHeads(heads, v, q, repeats);
  std::vector<Stacked> terms;
  for (const auto& [tensor, kind] : given) {
    if (!tensor) continue;
    const Stacked& term = terms.emplace_back(termOf(context, kind, *tensor));
    const auto before = std::pair(heads, scores);
    broadcast(heads, term.outer());
    broadcast(scores, std::array{term.size(-2), term.size(-1)});
    check(kind != Masking::Fused || before == std::pair(heads, scores), "the mask's sizes ",
          Shown{tensor->sizes}, " do not fit the scores");
    params.terms[params.termCount++] = {kind, term.tensor.dtype == DType::Bool, term.step(-2), term.step(-1)};
  }
  check(k.size(-1) == params.keyWidth && v.size(-2) == scores[1],
        "shapes cannot be multiplied: the query is ", Shown{q.tensor.sizes}, ", the key ",
        Shown{k.tensor.sizes}, " and the value ", Shown{v.tensor.sizes});
  params.queries = scores[0], params.keys = scores[1];
  params.queryStride = q.step(-2), params.keyStride = k.step(-2), params.valueStride = v.step(-2);
  params.usesInt8 = mayUseInt8 && std::min(params.queries, params.keys) >= kMinInt8Length &&
                    params.keyWidth > 0 && params.keyWidth <= kMaxInt8Width;

  Sizes sizes = heads;
  sizes.insert(sizes.end(), {params.queries, params.valueWidth});
  const Tensor result = allocateAttention(context, std::move(sizes), arguments.flag());
  if (params.keys == 0) std::fill_n(result.as<float>(), result.numel(), 0.F);
  if (params.keys == 0 || result.numel() == 0) return {result};
  params.outputStride = result.stride(-2);

  const Sizes queries = q.offsetsIn(heads), keys = k.offsetsIn(heads, keyRepeats),
              values = v.offsetsIn(heads, valueRepeats), outputs = Stacked{result, 2}.offsetsIn(heads);
  std::vector<AttentionHead> all(queries.size());
  for (size_t i = 0; i < all.size(); ++i) {
    all[i] = {q.tensor.as<float>() + queries[i],
              k.tensor.as<float>() + keys[i],
              v.tensor.as<float>() + values[i],
              result.as<float>() + outputs[i],
              {}};
  }
  for (size_t term = 0; term < terms.size(); ++term) {
    const Tensor& tensor = terms[term].tensor;
    const Sizes offsets = terms[term].offsetsIn(heads);
    for (size_t i = 0; i < all.size(); ++i)
      all[i].terms[term] = tensor.as<uint8_t>() + offsets[i] * bytesOf(tensor.dtype);
  }
  params.heads = all.data(), params.headCount = std::ssize(all);
  runKernel(context.kernels.attention, params, context.threads);
  return {result};
}

}  // namespace jitquant::runtime
