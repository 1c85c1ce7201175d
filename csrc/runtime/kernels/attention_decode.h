// Attention for a few queries, as in a step of a decoder. It is bound by memory, so a task reads one chunk of
// a key and value head once, for all queries of all heads that share it, and copies it to the new KV cache
// meanwhile. The keys lie across the lanes. A second kernel merges the chunks, as in Flash-Decoding.
#pragma once

#include "runtime/kernels/attention_scores.h"

namespace jitquant::runtime {
namespace {

// One query of one head.
struct DecodeRow {
  DecodeRow(const DecodeParams& params, int64_t row)
      : head(params.attention.heads[row / params.attention.queries]),
        query(row % params.attention.queries),
        output(head.output + query * params.attention.outputStride) {}

  const AttentionHead& head;
  const int64_t query;
  float* const output;
};

// A chunk's share of a row: its largest score, its sum of weights, and its weighted sum of values.
inline float* partialOf(const DecodeParams& params, int64_t row, int64_t chunk) {
  const int64_t chunks = ceilDiv(params.attention.keys, kDecodeChunk);
  return params.partials + (row * chunks + chunk) * (2 + params.attention.valueWidth);
}

// The keys or the values of one task. They are read as several streams at once: on a Zen 4 with 4 kB pages,
// one stream gives 14 GB/s and four give 18.
struct ChunkRows {
  static constexpr int kStreams = 4;

  int64_t streamLength() const { return roundUp(count, kLanes) / kStreams; }
  const float* at(int64_t row) const { return row < pastRows ? past + row * pastStride : own + row * stride; }

  void prefetch(int stream, int64_t step) const {
    const int64_t row = stream * streamLength() + step;
    if (row >= count) return;
    const float* first = at(row);
    for (int64_t i = 0; i < width; i += kCacheLine / sizeof(float)) __builtin_prefetch(first + i);
  }

  // For the first reader of a row. It prefetches a later one, which may be of the rows that are read next.
  void arriveAt(int stream, int64_t step, const ChunkRows& next, bool bypassesCaches) const {
    constexpr int64_t kAhead = 6;
    const int64_t length = streamLength();
    step + kAhead < length ? prefetch(stream, step + kAhead) : next.prefetch(stream, step + kAhead - length);
    copyIfPast(stream * length + step, bypassesCaches);
  }

  void copyIfPast(int64_t row, bool bypassesCaches) const {
    if (row >= pastRows) return;
    const float* from = past + row * pastStride;
    float* to = const_cast<float*>(own) + row * stride;
    if (bypassesCaches) {
      for (int64_t i = 0; i < width; i += kLanes) storeStreaming(to + i, load(from + i));
    } else {
      forVectors(width, [=](int64_t i, int64_t lanes) { store(to + i, load(from + i, lanes), lanes); });
    }
  }

  const float *own = nullptr, *past = nullptr;
  int64_t count = 0, pastRows = 0, width = 0, stride = 0, pastStride = 0;
};

class DecodeKernel {
 public:
  DecodeKernel(const DecodeParams& params, int64_t, Workspace& workspace)
      : decode_(params),
        params_(params.attention),
        chunks_(ceilDiv(params_.keys, kDecodeChunk)),
        groupRows_(params.groupSize * params_.queries),
        weights_(workspace.take<float>(kTileRows * kDecodeChunk)) {}

  int64_t tasks() const { return params_.headCount / decode_.groupSize * chunks_; }
  // A vector from memory takes about as long as 8 operations.
  int64_t work() const {
    return tasks() * min(params_.keys, kDecodeChunk) * (groupRows_ + 8) *
           (params_.keyWidth + params_.valueWidth) / kLanes;
  }

  void run(Range tasks) const {
    for (int64_t task = tasks.begin; task < tasks.end; ++task) {
      const ChunkRows keys = keysOf(task), values = valuesOf(task),
                      nextKeys = task + 1 < tasks.end ? keysOf(task + 1) : ChunkRows();
      for (int64_t done = 0; done < groupRows_; done += kTileRows) {
        const int64_t row = task / chunks_ * groupRows_ + done;
        withConstant<kTileRows>(groupRows_ - done, [&](auto rows) {
          attend<rows.value>(row, task % chunks_, keys, values, nextKeys, done == 0);
        });
      }
    }
    if (decode_.bypassesCaches) finishStreaming();
  }

 private:
  static constexpr int kTileRows = kRegisters == 32 ? 4 : 3, kStreams = ChunkRows::kStreams,
                       kTileVectors = kRegisters / 8;

  ChunkRows rowsOf(int64_t task, const float* own, const float* past, int64_t width, int64_t stride,
                   int64_t pastStride) const {
    const int64_t first = task % chunks_ * kDecodeChunk, count = min(kDecodeChunk, params_.keys - first);
    const int64_t pastRows = max(0, min(count, decode_.pastLength - first));
    return {own + first * stride,
            pastRows > 0 ? past + first * pastStride : nullptr,
            count,
            pastRows,
            width,
            stride,
            pastStride};
  }

  ChunkRows keysOf(int64_t task) const {
    const int64_t head = task / chunks_ * decode_.groupSize;
    return rowsOf(task, params_.heads[head].keys, decode_.past ? decode_.past[head].keys : nullptr,
                  params_.keyWidth, params_.keyStride, decode_.pastKeyStride);
  }

  ChunkRows valuesOf(int64_t task) const {
    const int64_t head = task / chunks_ * decode_.groupSize;
    return rowsOf(task, params_.heads[head].values, decode_.past ? decode_.past[head].values : nullptr,
                  params_.valueWidth, params_.valueStride, decode_.pastValueStride);
  }

  // The first tile of rows reads the chunk from memory, and the others find it in L2.
  template <int Rows>
  [[gnu::noinline]] void attend(int64_t firstRow, int64_t chunk, const ChunkRows keys, const ChunkRows values,
                                const ChunkRows nextKeys, bool isFirst) const {
    const bool bypassesCaches = decode_.bypassesCaches;
    const float* queries[Rows];
    for (int r = 0; r < Rows; ++r) {
      const DecodeRow row(decode_, firstRow + r);
      queries[r] = row.head.queries + row.query * params_.queryStride;
    }
    score(queries, keys, [&](int stream, int64_t step) {
      if (isFirst) keys.arriveAt(stream, step, values, bypassesCaches);
    });

    float *outputs[Rows], factors[Rows];
    for (int r = 0; r < Rows; ++r) {
      const DecodeRow row(decode_, firstRow + r);
      float* weights = weights_ + r * kDecodeChunk;
      const float largest = mask(row, weights, chunk * kDecodeChunk, keys.count),
                  total = exponentiate(weights, keys.count, largest);
      if (chunks_ == 1) {
        outputs[r] = row.output, factors[r] = normalizerOf(params_, splat(total))[0];
      } else {
        float* partial = partialOf(decode_, firstRow + r, chunk);
        partial[0] = largest, partial[1] = total;
        outputs[r] = partial + 2, factors[r] = 1;
      }
    }

    for (int64_t start = 0; start < values.width;) {
      const auto meanwhile = [&, leads = isFirst && start == 0](int stream, int64_t step) {
        if (leads) values.arriveAt(stream, step, nextKeys, bypassesCaches);
      };
      withConstant<kTileVectors>(max(1, (values.width - start) / kLanes), [&](auto vectors) {
        sumValues<Rows, vectors.value>(values, start, outputs, factors, meanwhile);
        start += vectors.value * kLanes;
      });
    }
  }

  // Lane i of the result has the sum of two lanes of `even` if i is even, and else of `odd`. So a tree of
  // these leaves the sum of each of kLanes vectors in a lane of its own.
  static Floats addPairs(Floats even, Floats odd) { return zipLow(even, odd) + zipHigh(even, odd); }

  // Fills weights_ with the products of the queries and the keys.
  template <int Rows, typename Meanwhile>
  void score(const float* const (&queries)[Rows], const ChunkRows& keys, Meanwhile meanwhile) const {
    constexpr int kTiles = kLanes / kStreams;
    float* scores = weights_;
    const int64_t length = keys.streamLength();
    for (int64_t first = 0; first < length; first += kTiles) {
      Floats sums[Rows][kTiles];
      for (int tile = 0; tile < kTiles; ++tile) {
        const float* rows[kStreams];
        JITQUANT_UNROLL
        for (int k = 0; k < kStreams; ++k) {
          meanwhile(k, first + tile);
          rows[k] = keys.at(min(k * length + first + tile, keys.count - 1));
        }
        Floats accumulators[Rows][kStreams] = {};
        forVectors(keys.width, [&](int64_t start, int64_t lanes) __attribute__((always_inline)) {
          Floats parts[Rows];
          JITQUANT_UNROLL
          for (int r = 0; r < Rows; ++r) parts[r] = load(queries[r] + start, lanes);
          JITQUANT_UNROLL
          for (int k = 0; k < kStreams; ++k) {
            const Floats part = load(rows[k] + start, lanes);
            JITQUANT_UNROLL
            for (int r = 0; r < Rows; ++r) accumulators[r][k] = fma(parts[r], part, accumulators[r][k]);
          }
        });
        JITQUANT_UNROLL
        for (int r = 0; r < Rows; ++r)
          sums[r][tile] = addPairs(addPairs(accumulators[r][0], accumulators[r][2]),
                                   addPairs(accumulators[r][1], accumulators[r][3]));
      }
      JITQUANT_UNROLL
      for (int r = 0; r < Rows; ++r) {
        JITQUANT_UNROLL
        for (int half = kTiles / 2; half > 0; half /= 2) {
          JITQUANT_UNROLL
          for (int i = 0; i < half; ++i) sums[r][i] = addPairs(sums[r][i], sums[r][i + half]);
        }
        JITQUANT_UNROLL
        for (int k = 0; k < kStreams; ++k)
          __builtin_memcpy(scores + r * kDecodeChunk + k * length + first,
                           reinterpret_cast<const LooseFloat*>(&sums[r][0]) + k * kTiles,
                           kTiles * sizeof(float));
      }
    }
  }

  // Scales and masks the scores of the keys from `first` on, and returns the largest.
  [[gnu::noinline]] float mask(const DecodeRow& row, float* scores, int64_t first, int64_t count) const {
    const AttentionParams& params = params_;
    const int64_t visible = params.isCausal ? min(count, row.query + 1 - first) : count;
    Floats largest = splat(-kInfinity);
    for (int64_t key = 0; key < count; key += kLanes) {
      Floats own = load(scores + key) * params.scale;
      for (int64_t i = 0; i < params.termCount; ++i)
        own = withTerm(params.terms[i], params.fill, own,
                       termRow(params.terms[i], row.head.terms[i], row.query, first + key, count - key));
      own = laneNumbers() < static_cast<float>(visible - key) ? own : splat(-kInfinity);
      store(scores + key, own);
      largest = max(own, largest);
    }
    return largestOf(largest);
  }

  // Turns scores into weights, and returns their sum.
  [[gnu::noinline]] static float exponentiate(float* scores, int64_t count, float largest) {
    const Floats reference = orZero(splat(largest));
    Floats total{};
    for (int64_t key = 0; key < count; key += kLanes) {
      const Floats weights = probabilityOf(load(scores + key), reference);
      store(scores + key, weights);
      total += weights;
    }
    return sumOf(total);
  }

  template <int Rows, int Vectors, typename Meanwhile>
  void sumValues(const ChunkRows& values, int64_t start, float* const (&outputs)[Rows],
                 const float (&factors)[Rows], Meanwhile meanwhile) const {
    const int64_t lanes = Vectors > 1 ? kLanes : values.width - start;
    const float* weights = weights_;
    Floats accumulators[Rows][Vectors] = {};
    for (int64_t step = 0, length = values.streamLength(); step < length; ++step) {
      for (int64_t stream = 0, key = step; stream < kStreams && key < values.count; ++stream, key += length) {
        meanwhile(stream, step);
        const float* row = values.at(key) + start;
        JITQUANT_UNROLL
        for (int v = 0; v < Vectors; ++v) {
          const Floats part = load(row + v * kLanes, lanes);
          JITQUANT_UNROLL
          for (int r = 0; r < Rows; ++r)
            accumulators[r][v] = fma(splat(weights[r * kDecodeChunk + key]), part, accumulators[r][v]);
        }
      }
    }
    JITQUANT_UNROLL
    for (int r = 0; r < Rows; ++r) {
      JITQUANT_UNROLL
      for (int v = 0; v < Vectors; ++v)
        store(outputs[r] + start + v * kLanes, accumulators[r][v] * factors[r], lanes);
    }
  }

  const DecodeParams& decode_;
  const AttentionParams& params_;
  const int64_t chunks_, groupRows_;
  float* weights_;  // [kTileRows][kDecodeChunk]
};

class MergeChunksKernel {
 public:
  MergeChunksKernel(const DecodeParams& params, int64_t, Workspace& workspace)
      : decode_(params),
        params_(params.attention),
        chunks_(ceilDiv(params_.keys, kDecodeChunk)),
        weights_(workspace.take<float>(roundUp(chunks_, kLanes))) {}

  int64_t tasks() const { return params_.headCount * params_.queries; }
  int64_t work() const { return tasks() * chunks_ * (params_.valueWidth / kLanes + 4); }

  void run(Range tasks) const {
    for (int64_t row = tasks.begin; row < tasks.end; ++row) {
      float largest = -kInfinity, total = 0;
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        weights_[chunk] = partialOf(decode_, row, chunk)[0];
        largest = weights_[chunk] > largest ? weights_[chunk] : largest;
      }
      forVectors(chunks_, [&](int64_t start, int64_t lanes) {
        store(weights_ + start, probabilityOf(load(weights_ + start, lanes), orZero(splat(largest))));
      });
      for (int64_t chunk = 0; chunk < chunks_; ++chunk)
        total += weights_[chunk] * partialOf(decode_, row, chunk)[1];
      forVectors(params_.valueWidth, [&](int64_t start, int64_t lanes) {
        Floats sum{};
        for (int64_t chunk = 0; chunk < chunks_; ++chunk)
          sum = fma(splat(weights_[chunk]), load(partialOf(decode_, row, chunk) + 2 + start, lanes), sum);
        store(DecodeRow(decode_, row).output + start, sum * normalizerOf(params_, splat(total)), lanes);
      });
    }
  }

 private:
  const DecodeParams& decode_;
  const AttentionParams& params_;
  const int64_t chunks_;
  float* weights_;
};

}  // namespace
}  // namespace jitquant::runtime
