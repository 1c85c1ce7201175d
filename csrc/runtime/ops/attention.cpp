#include <cmath>

#include "runtime/ops/ops.h"

namespace jitquant::runtime::ops {
namespace {

// With fewer queries or keys, rounding them costs more than int8 products save.
constexpr int64_t kLeastRoundedLength = 128;
constexpr int64_t kMostRoundedWidth = 1024;

// A tensor whose last `inner` dimensions are read as a whole, and whose others broadcast.
struct Stacked {
  Stacked(const Tensor& given, size_t inner)
      : tensor(given),
        sizes(sizesOf(given).begin(), sizesOf(given).end()),
        strides(stridesOf(given).begin(), stridesOf(given).end()),
        inner(inner) {
    while (sizes.size() < inner) sizes.insert(sizes.begin(), 1), strides.insert(strides.begin(), 0);
  }

  static Stacked ofRows(const Tensor& given, size_t inner, const char* role) {
    checkDtype(given, ScalarType::Float, role);
    check(given.dim() >= static_cast<int64_t>(inner), "expected ", role, " to have at least ", inner,
          " dimensions");
    return {stridesOf(given).back() == 1 ? given : dense(given, ScalarType::Float, role), inner};
  }

  SizesView outer() const { return SizesView(sizes).first(sizes.size() - inner); }
  int64_t size(int64_t dim) const { return sizes.end()[dim]; }
  int64_t step(int64_t dim) const { return size(dim) == 1 ? 0 : strides.end()[dim]; }
  Sizes offsetsIn(SizesView whole) const { return broadcastOffsets(whole, outer(), strides); }

  // Each head then stands for `repeats` neighbours.
  Sizes offsetsIn(SizesView whole, int64_t repeats) const {
    if (repeats == 1) return offsetsIn(whole);
    Sizes split(whole.begin(), whole.end()), own(outer().begin(), outer().end());
    split.back() = own.back();
    split.push_back(repeats);
    own.push_back(1);
    return broadcastOffsets(split, own, strides);
  }

  Tensor tensor;
  Sizes sizes, strides;
  size_t inner;
};

// Returns how many query heads share each of these, and widens `heads` by them.
int64_t shareHeads(Sizes& heads, const Stacked& shared, const Stacked& query, int64_t repeats) {
  Sizes own(shared.outer().begin(), shared.outer().end());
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

Tensor maskFor(Masking masking, const Tensor& mask) {
  const ScalarType dtype = mask.scalar_type();
  if (dtype == ScalarType::Bool) return mask;
  if (masking == Masking::Add && dtype != ScalarType::Float && dtype != ScalarType::Double)
    return torch::stable::to(mask, ScalarType::Float);
  checkDtype(mask, masking == Masking::Fill ? ScalarType::Bool : ScalarType::Float, "the mask");
  return mask;
}

}  // namespace

Tensor attention(Tensor query, Tensor key, Tensor value, OptionalTensor mask, int64_t masking, double fill,
                 std::optional<double> scale, bool isCausal, int64_t repeats, bool mayRound) {
  const Stacked q = Stacked::ofRows(query, 2, "the query"), k = Stacked::ofRows(key, 2, "the key"),
                v = Stacked::ofRows(value, 2, "the value");
  AttentionJob job{.keyWidth = q.size(-1),
                   .valueWidth = v.size(-1),
                   .masking = enumOf<Masking>(masking, "masking"),
                   .isCausal = isCausal};
  Sizes heads(q.outer().begin(), q.outer().end()), scores{q.size(-2), k.size(-2)};
  const int64_t keyRepeats = shareHeads(heads, k, q, repeats),
                valueRepeats = shareHeads(heads, v, q, repeats);
  std::optional<Stacked> m;
  if (mask) {
    m.emplace(maskFor(job.masking, *mask), 2);
    const auto before = std::pair(heads, scores);
    broadcast(heads, m->outer());
    broadcast(scores, SizesView(m->sizes).last(2));
    check(job.masking != Masking::Fused || before == std::pair(heads, scores), "the mask's sizes ",
          Shown{m->sizes}, " do not fit the scores");
    job.maskQueryStride = m->step(-2), job.maskKeyStride = m->step(-1);
    job.maskIsBool = m->tensor.scalar_type() == ScalarType::Bool;
  }
  check(k.size(-1) == job.keyWidth && v.size(-2) == scores[1], "shapes cannot be multiplied: the query is ",
        Shown{q.sizes}, ", the key ", Shown{k.sizes}, " and the value ", Shown{v.sizes});
  job.queries = scores[0], job.keys = scores[1];
  job.queryStride = q.step(-2), job.keyStride = k.step(-2), job.valueStride = v.step(-2);
  job.scale = static_cast<float>(scale.value_or(1 / std::sqrt(static_cast<double>(job.keyWidth))));
  job.fill = static_cast<float>(fill);
  job.roundsProducts = mayRound && std::min(job.queries, job.keys) >= kLeastRoundedLength &&
                       job.keyWidth > 0 && job.keyWidth <= kMostRoundedWidth;

  // The heads of a position lie side by side, as the next layer wants them.
  Sizes sizes = heads;
  sizes.insert(sizes.end(), {job.queries, job.valueWidth});
  const bool hasHeads = heads.size() >= 2;
  if (hasHeads) std::swap(sizes.end()[-3], sizes.end()[-2]);
  Sizes strides = contiguousStrides(sizes);
  if (hasHeads) std::swap(sizes.end()[-3], sizes.end()[-2]), std::swap(strides.end()[-3], strides.end()[-2]);
  Tensor result = allocate(sizes, strides, ScalarType::Float);
  if (result.numel() == 0 || job.keys == 0) return torch::stable::zero_(result);
  job.outputStride = strides.end()[-2];

  const Sizes queries = q.offsetsIn(heads), keys = k.offsetsIn(heads, keyRepeats),
              values = v.offsetsIn(heads, valueRepeats), masks = m ? m->offsetsIn(heads) : Sizes(),
              outputs = broadcastOffsets(heads, heads, strides);
  const Head first{dataOf<float>(q.tensor), dataOf<float>(k.tensor), dataOf<float>(v.tensor),
                   m ? m->tensor.const_data_ptr() : nullptr, mutableDataOf<float>(result)};
  std::vector<Head> all;
  for (size_t i = 0; i < queries.size(); ++i) {
    all.push_back(
        {first.queries + queries[i], first.keys + keys[i], first.values + values[i],
         m ? static_cast<const uint8_t*>(first.mask) + masks[i] * (job.maskIsBool ? 1 : 4) : nullptr,
         first.output + outputs[i]});
  }
  job.heads = all.data(), job.headCount = std::ssize(all);
  kernels().attention(job, torchThreads());
  return result;
}

Tensor rotate(Tensor input, Tensor cosines, Tensor sines) {
  const Stacked rotated = Stacked::ofRows(input, 1, "the input");
  const int64_t width = rotated.size(-1);
  const auto widened = [&](const Tensor& factors) {
    Sizes sizes(sizesOf(factors).begin(), sizesOf(factors).end());
    broadcast(sizes, std::array{width});
    if (std::ranges::equal(sizes, sizesOf(factors))) return factors;
    Tensor copy = allocate(sizes);
    return torch::stable::copy_(copy, factors);
  };
  const std::array operands{rotated, Stacked::ofRows(widened(cosines), 1, "the cosines"),
                            Stacked::ofRows(widened(sines), 1, "the sines")};
  Sizes sizes;
  for (const Stacked& operand : operands) {
    check(operand.size(-1) == width && width % 2 == 0, "a rotation needs rows of one even width, but got ",
          width, " and ", operand.size(-1));
    broadcast(sizes, operand.sizes);
  }
  const Tensor result = allocate(sizes);
  sizes.pop_back();
  const std::array offsets{operands[0].offsetsIn(sizes), operands[1].offsetsIn(sizes),
                           operands[2].offsetsIn(sizes)};
  const RotationRow first{dataOf<float>(operands[0].tensor), dataOf<float>(operands[1].tensor),
                          dataOf<float>(operands[2].tensor), mutableDataOf<float>(result)};
  std::vector<RotationRow> rows(offsets[0].size());
  for (size_t i = 0; i < rows.size(); ++i)
    rows[i] = {first.input + offsets[0][i], first.cosines + offsets[1][i], first.sines + offsets[2][i],
               first.output + i * width};
  kernels().rotate(rows.data(), std::ssize(rows), width);
  return result;
}

}  // namespace jitquant::runtime::ops
