// A group norm is one pass for the moments of each channel, and then the epilogue with a scale and a bias.
#pragma once

#include "runtime/kernels/elementwise.h"

namespace jitquant::runtime {
namespace {

// Of each channel in some pixels: the mean, and the sum of the squares about it. The sums are about the first
// pixel, so that a large mean does not swamp the spread. Pixels are read in the order that they lie in.
template <typename Element>
void findMoments(const GroupNormJob& job, int64_t place, int64_t rows, float* means, float* squares) {
  constexpr int64_t kAheadBytes = 2 << 10;
  const int64_t channels = job.channels, stride = job.input.stride;
  const Element* first = static_cast<const Element*>(job.input.data) + place * stride;
  __builtin_memset(means, 0, channels * sizeof(float));
  __builtin_memset(squares, 0, channels * sizeof(float));
  for (int64_t row = 1; row < rows; ++row) {
    forVectors(channels, [=](int64_t channel, int64_t width) {
      __builtin_prefetch(first + row * stride + channel + kAheadBytes / sizeof(Element));
      const Floats x = load(first + row * stride + channel, width) - load(first + channel, width);
      store(means + channel, load(means + channel, width) + x, width);
      store(squares + channel, fma(x, x, load(squares + channel, width)), width);
    });
  }
  forVectors(channels, [&, count = static_cast<float>(rows)](int64_t channel, int64_t width) {
    const Affine affine = affineOf(job.input.grid, channel, width);
    const Floats sum = load(means + channel, width), energy = load(squares + channel, width);
    store(means + channel, fma(load(first + channel, width) + sum / count, affine.scale, affine.bias), width);
    store(squares + channel, max(Floats{}, energy - sum * sum / count) * affine.scale * affine.scale, width);
  });
}

// Each task is some pixels of one image.
struct PixelChunks {
  static constexpr int64_t kRows = 32;

  explicit PixelChunks(const GroupNormJob& job)
      : pixels(job.pixels),
        ofImage(ceilDiv(pixels, kRows)),
        count(job.images * ofImage),
        work(job.images * pixels * ceilDiv(job.channels, kLanes) * 6) {}

  int64_t rowsOf(int64_t task) const { return least(kRows, pixels - task % ofImage * kRows); }
  int64_t placeOf(int64_t task) const { return task / ofImage * pixels + task % ofImage * kRows; }

  const int64_t pixels, ofImage, count, work;
};

// For each image, the scale of each channel and then its bias.
inline void findAffines(const GroupNormJob& job, const PixelChunks& chunks, const Threads& threads,
                        float* affines) {
  const int64_t channels = job.channels, width = channels / job.groups;
  const Scratch<float> moments(2 * chunks.count * channels);
  share(chunks.count, chunks.work, threads, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      float* own = moments.get() + 2 * task * channels;
      (job.input.grid.scales ? findMoments<uint8_t> : findMoments<float>)(job, chunks.placeOf(task),
                                                                          chunks.rowsOf(task), own,
                                                                          own + channels);
    }
  });

  const Scratch<double> totals(2 * channels);
  for (int64_t image = 0; image < job.images; ++image, affines += 2 * channels) {
    double *sums = totals.get(), *energies = sums + channels;
    __builtin_memset(sums, 0, 2 * channels * sizeof(double));
    for (int64_t task = image * chunks.ofImage; task < (image + 1) * chunks.ofImage; ++task) {
      const float* own = moments.get() + 2 * task * channels;
      const auto rows = static_cast<double>(chunks.rowsOf(task));
      for (int64_t c = 0; c < channels; ++c)
        sums[c] += rows * own[c], energies[c] += rows * own[c] * own[c] + own[channels + c];
    }
    for (int64_t first = 0; first < channels; first += width) {
      const auto size = static_cast<double>(width * job.pixels);
      double mean = 0, energy = 0;
      for (int64_t c = first; c < first + width; ++c) mean += sums[c] / size, energy += energies[c] / size;
      const double variance = energy - mean * mean,
                   factor = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + job.norm.epsilon);
      for (int64_t c = first; c < first + width; ++c) {
        affines[c] = static_cast<float>(factor * job.norm.gains[c]);
        affines[channels + c] = static_cast<float>(job.norm.offsets[c] - mean * factor * job.norm.gains[c]);
      }
    }
  }
}

inline void groupNorm(const GroupNormJob& job, const Threads& threads) {
  const PixelChunks chunks(job);
  const int64_t channels = job.channels;
  const Scratch<float> affines(2 * job.images * channels);
  if (job.groups > 0) findAffines(job, chunks, threads, affines.get());
  // A chunk of wide pixels would not stay in the first-level cache.
  const int64_t bandRows = channels > 256 ? PixelChunks::kRows / 4 : PixelChunks::kRows;
  share(chunks.count, 2 * chunks.work, threads, [&](int64_t begin, int64_t end) {
    const Target& target = job.epilogue.target;
    Finisher finisher(job.epilogue, elementsOf(job.input));
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = chunks.placeOf(task), last = first + chunks.rowsOf(task);
      const float* scales =
          job.groups > 0 ? affines.get() + 2 * (task / chunks.ofImage) * channels : job.norm.gains;
      const float* biases = job.groups > 0 ? scales + channels : job.norm.offsets;
      for (int64_t place = first; place < last; place += bandRows) {
        const int64_t rows = least(bandRows, last - place);
        for (int64_t channel = 0; channel < channels; channel += kLanes) {
          const int64_t lanes = least(kLanes, channels - channel);
          const Affine own = affineOf(job.input.grid, channel, lanes);
          const Floats scale = load(scales + channel, lanes);
          finisher.select(channel, lanes,
                          {own.scale * scale, fma(own.bias, scale, load(biases + channel, lanes))});
          fetchShare(job.input, place + rows, rows, channel);
          fetchShare({target.data, target.stride, target.grid}, place + rows, rows, channel);
          finisher.finish(columnOf(job.input, place, rows, channel));
        }
      }
    }
  });
}

}  // namespace
}  // namespace jitquant::runtime
