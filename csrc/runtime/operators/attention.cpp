#include "runtime/operators/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/operators/stacked.h"

namespace jitquant::runtime {
namespace {

// With fewer queries or keys, quantizing them costs more than int8 GEMMs save.
constexpr int64_t kMinInt8Length = 128;
constexpr int64_t kMaxInt8Width = 1024;
// With more queries, the kernels that hold them across the lanes are faster.
constexpr int64_t kMaxDecodeQueries = 8;

// Returns how many query heads share each of these, and widens `heads` by them. See `offsetsIn` for its sign.
int64_t shareHeads(Sizes& heads, const Stacked& shared, const Stacked& query, int64_t repeats) {
  Sizes own = copyOf(shared.outer());
  if (repeats != 1) {
    check(repeats != INT64_MIN && !own.empty() && !query.outer().empty() && own.back() > 0,
          "grouped heads need a dimension of heads");
    check(repeats != 0 || query.size(-3) % own.back() == 0,
          "the number of key and value heads must divide the number of query heads");
    if (repeats == 0) repeats = query.size(-3) / own.back();
    own.back() = productOf(std::array{own.back(), std::abs(repeats)});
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

// Puts the heads that read the same keys and values side by side, each with its past if there is any. Returns
// how many make a group.
int64_t groupHeads(std::vector<AttentionHead>& heads, std::vector<PastHead>& past) {
  const auto sourceOf = [](const AttentionHead& head) { return std::pair(head.keys, head.values); };
  if (!std::ranges::is_sorted(heads, {}, sourceOf)) {
    std::vector<size_t> order(heads.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](size_t i) { return std::pair(sourceOf(heads[i]), i); });
    const auto before = std::pair(heads, past);
    for (size_t i = 0; i < heads.size(); ++i) heads[i] = before.first[order[i]];
    for (size_t i = 0; i < past.size(); ++i) past[i] = before.second[order[i]];
  }
  int64_t size = std::ssize(heads);
  for (int64_t i = 1; i < std::ssize(heads); ++i) {
    if (sourceOf(heads[i]) != sourceOf(heads[i - 1])) size = std::gcd(size, i);
  }
  return size;
}

// Whether a new cache is so large that the next step will not find it in L2, and its rows are whole lines.
// On a Zen 4, non-temporal stores then save 5% of a step.
bool isWorthStreaming(const Tensor& rows) {
  constexpr int64_t kLineFloats = kCacheLine / sizeof(float), kCachesOfModel = 16;
  return rows.numel() * bytesOf(rows.dtype) * kCachesOfModel > cacheSizes().l2 &&
         rows.size(-1) % kLineFloats == 0 && reinterpret_cast<uintptr_t>(rows.data) % kCacheLine == 0;
}

void decode(Context& context, DecodeParams params) {
  const AttentionParams& attention = params.attention;
  const int64_t chunks = ceilDiv(attention.keys, kDecodeChunk);
  if (chunks > 1)
    params.partials = context.buffer<float>(
        productOf(std::array{attention.headCount, attention.queries, chunks, 2 + attention.valueWidth}));
  runKernel(context.kernels.decode, params, context.threads);
  if (chunks > 1) runKernel(context.kernels.mergeChunks, params, context.threads);
}

}  // namespace

Tensor attend(Context& context, const Tensor& query, const Tensor& key, const Tensor& value,
              Arguments& arguments, std::optional<PastRows> past) {
  // For where the decode kernel cannot do it.
  const auto copyPast = [&] {
    if (!past) return;
    copyElements(past->keys, context.reinterpret(key, copyOf(past->keys.sizes), copyOf(key.strides)));
    copyElements(past->values, context.reinterpret(value, copyOf(past->values.sizes), copyOf(value.strides)));
    past.reset();
  };
  if (past && (past->keys.stride(-1) != 1 || past->values.stride(-1) != 1 || key.stride(-1) != 1 ||
               value.stride(-1) != 1 ||
               !std::ranges::equal(key.sizes.first(key.rank() - 1), value.sizes.first(value.rank() - 1))))
    copyPast();
  const Stacked q = Stacked::ofRows(context, query, 2, "the query"),
                k = Stacked::ofRows(context, key, 2, "the key"),
                v = Stacked::ofRows(context, value, 2, "the value");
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
  const bool decodes = params.queries <= kMaxDecodeQueries;
  if (!decodes || params.isCausal || result.numel() == 0 || key.numel() == 0 || params.keys != k.size(-2))
    copyPast();
  if (params.keys == 0 || result.numel() == 0) return result;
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
  if (!decodes) {
    runKernel(context.kernels.attention, params, context.threads);
    return result;
  }

  if (params.isCausal) params.keys = std::min(params.keys, params.queries);
  DecodeParams step{params};
  std::vector<PastHead> pastHeads;
  if (past) {
    const Sizes pastKeys = Stacked{past->keys, 2}.offsetsIn(heads, keyRepeats),
                pastValues = Stacked{past->values, 2}.offsetsIn(heads, valueRepeats);
    for (size_t i = 0; i < all.size(); ++i)
      pastHeads.push_back({past->keys.as<float>() + pastKeys[i], past->values.as<float>() + pastValues[i]});
    step.past = pastHeads.data(), step.pastLength = past->keys.size(-2);
    step.pastKeyStride = past->keys.stride(-2), step.pastValueStride = past->values.stride(-2);
    step.bypassesCaches = isWorthStreaming(key) && isWorthStreaming(value);
  }
  step.groupSize = groupHeads(all, pastHeads);
  decode(context, step);
  return result;
}

Results calls::attention(Context& context, Arguments& arguments) {
  const Tensor query = arguments.tensor(), key = arguments.tensor(), value = arguments.tensor();
  return {attend(context, query, key, value, arguments)};
}

}  // namespace jitquant::runtime
