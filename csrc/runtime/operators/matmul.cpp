// A batched product of two activations, in float. The right one is packed like a weight at each call.
#include "runtime/operators/copy.h"
#include "runtime/operators/epilogue.h"

namespace jitquant::runtime {

Results calls::matmul(Context& context, Arguments& arguments) {
  const Tensor left = asFloats(context, arguments.tensor(), "the input"),
               right = asFloats(context, arguments.tensor(), "the matrix");
  const auto epilogue = EpilogueArguments::read(arguments);
  check(left.rank() >= 2 && right.rank() >= 2 && left.size(-1) == right.size(-2),
        "shapes cannot be multiplied: ", Shown{left.sizes}, " and ", Shown{right.sizes});
  const int64_t m = left.size(-2), k = left.size(-1), n = right.size(-1);
  Sizes batch = copyOf(left.sizes.first(left.rank() - 2));
  const SizesView rightBatch = right.sizes.first(right.rank() - 2);
  broadcast(batch, rightBatch);
  const auto shapeWith = [](SizesView outer, int64_t rows, int64_t columns) {
    Sizes sizes = copyOf(outer);
    sizes.insert(sizes.end(), {rows, columns});
    return ImageShape(sizes, 0);
  };
  const ImageShape shape = shapeWith(batch, m, n);
  if (k == 0) {
    float zero = 0;
    return {applyEpilogue(context, {context.reinterpret({&zero}, shape.sizes, Sizes(shape.sizes.size()))}, 0,
                          epilogue)};
  }
  return {produce(context, shape, epilogue, [&](const Epilogue& output) {
    // One matrix for the whole batch makes one GEMM.
    const bool isShared = productOf(rightBatch) == 1;
    const int64_t batches = isShared ? 1 : productOf(batch);
    auto* packed =
        context.buffer<uint8_t>(productOf(std::array{batches, packedBytes(n, k, WeightType::Float32)}));
    const InputRows matrices = rowsOf(context, {right}, shapeWith(isShared ? rightBatch : batch, k, n));
    runKernel(context.kernels.packFloats, {matrices, batches, n, k, packed}, context.threads);
    const Tensor rows = k == 1 || left.stride(-1) == 1 ? left : asContiguous(context, left);
    runKernel(
        context.kernels.linear,
        {.input = rowsOf(context, {rows}, shapeWith(batch, m, k)),
         .rows = shape.rows() / batches,
         .weights = {.packed = packed, .type = WeightType::Float32, .n = n, .k = k, .takesFloats = true},
         .epilogue = output,
         .batches = batches},
        context.threads);
  })};
}

}  // namespace jitquant::runtime
