// A group norm is one pass for the moments of each channel, and then the epilogue with a scale and a bias.
#pragma once

#include "runtime/kernels/elementwise.h"

namespace jitquant::runtime {
namespace {

// Of each channel in some pixels: the mean, and the sum of the squares about it.
inline void findMoments(const GroupNormJob& job, int64_t place, int64_t rows, float* means, float* squares) {
  for (int64_t channel = 0; channel < job.channels; channel += kLanes) {
    const int64_t width = least(kLanes, job.channels - channel);
    fetchShare(job.input, place + rows, rows, channel);
    const Column column = columnOf(job.input, place, rows, channel);
    const Affine affine = affineOf(job.input.grid, channel, width);
    const auto at = [&, hasLevels = job.input.grid.scales != nullptr](int64_t row) {
      const auto* element = static_cast<const uint8_t*>(column.elements) + row * column.stride;
      return hasLevels ? load(element, width) : load(reinterpret_cast<const float*>(element), width);
    };
    // About the first value, so that a large mean does not swamp the spread.
    const Floats origin = at(0), count = splat(static_cast<float>(rows));
    Floats sum{}, energy{};
    for (int64_t row = 1; row < rows; ++row) {
      const Floats x = at(row) - origin;
      sum += x, energy = fma(x, x, energy);
    }
    store(means + channel, fma(origin + sum / count, affine.scale, affine.bias), width);
    store(squares + channel, max(Floats{}, energy - sum * sum / count) * affine.scale * affine.scale, width);
  }
}

inline void groupNorm(const GroupNormJob& job, const Threads& threads) {
  constexpr int64_t kRows = 32;
  const int64_t channels = job.channels, chunks = partsOf(job.pixels, kRows), tasks = job.images * chunks,
                work = job.images * job.pixels * partsOf(channels, kLanes) * 6, width = channels / job.groups;
  const auto rowsOf = [&](int64_t task) { return least(kRows, job.pixels - task % chunks * kRows); };
  const auto placeOf = [&](int64_t task) { return task / chunks * job.pixels + task % chunks * kRows; };
  const Scratch<float> moments(2 * tasks * channels), affines(2 * job.images * channels);
  share(tasks, work, threads, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      float* own = moments.get() + 2 * task * channels;
      findMoments(job, placeOf(task), rowsOf(task), own, own + channels);
    }
  });

  const Scratch<double> totals(2 * channels);
  for (int64_t image = 0; image < job.images; ++image) {
    double *sums = totals.get(), *energies = sums + channels;
    __builtin_memset(sums, 0, 2 * channels * sizeof(double));
    for (int64_t task = image * chunks; task < (image + 1) * chunks; ++task) {
      const float* own = moments.get() + 2 * task * channels;
      const auto rows = static_cast<double>(rowsOf(task));
      for (int64_t c = 0; c < channels; ++c)
        sums[c] += rows * own[c], energies[c] += rows * own[c] * own[c] + own[channels + c];
    }
    float* scales = affines.get() + 2 * image * channels;
    for (int64_t first = 0; first < channels; first += width) {
      const auto size = static_cast<double>(width * job.pixels);
      double mean = 0, energy = 0;
      for (int64_t c = first; c < first + width; ++c) mean += sums[c] / size, energy += energies[c] / size;
      const double variance = energy - mean * mean,
                   factor = 1 / __builtin_sqrt((variance < 0 ? 0 : variance) + job.norm.epsilon);
      for (int64_t c = first; c < first + width; ++c) {
        scales[c] = static_cast<float>(factor * job.norm.gains[c]);
        scales[channels + c] = static_cast<float>(job.norm.offsets[c] - mean * factor * job.norm.gains[c]);
      }
    }
  }

  share(tasks, 2 * work, threads, [&](int64_t begin, int64_t end) {
    Finisher finisher(job.epilogue, elementsOf(job.input));
    for (int64_t task = begin; task < end; ++task) {
      const int64_t place = placeOf(task), rows = rowsOf(task);
      const Target& target = job.epilogue.target;
      const float* scales = affines.get() + 2 * (task / chunks) * channels;
      for (int64_t channel = 0; channel < channels; channel += kLanes) {
        const int64_t lanes = least(kLanes, channels - channel);
        const Affine own = affineOf(job.input.grid, channel, lanes);
        const Floats scale = load(scales + channel, lanes);
        finisher.select(channel, lanes,
                        {own.scale * scale, fma(own.bias, scale, load(scales + channels + channel, lanes))});
        fetchShare(job.input, place + rows, rows, channel);
        fetchShare({target.data, target.stride, target.grid}, place + rows, rows, channel);
        finisher.finish(columnOf(job.input, place, rows, channel));
      }
    }
  });
}

}  // namespace
}  // namespace jitquant::runtime
