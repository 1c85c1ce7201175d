// Registers the ops with torch. The schemas are a stored format: a change takes a new name.
#include "runtime/ops/ops.h"

namespace jitquant::runtime::ops {
namespace {

struct Registration {
  std::string name, signature;
  void (*kernel)(StableIValue*, uint64_t, uint64_t);
};

std::vector<Registration> tensorOps() {
  const std::string input = "(Tensor input, Tensor? grid, ",
                    layer = input + "bool is_rounded, Tensor weight, Tensor channels, ";
  const std::string epilogue = ", " JITQUANT_EPILOGUE_SCHEMA ") -> Tensor";
  return {
      {"pack_weight", "(Tensor matrices, int bits, int taps) -> (Tensor, Tensor)", TORCH_BOX(&packWeight)},
      {"pack_depthwise", "(Tensor weight) -> (Tensor, Tensor)", TORCH_BOX(&packDepthwise)},
      {"arrange_conv", "(Tensor weight, int[] geometry) -> Tensor", TORCH_BOX(&arrangeConv)},
      {"pack_table", "(Tensor table, int bits) -> Tensor", TORCH_BOX(&packTable)},
      {"linear", layer + "int width, int norm, Tensor? affine, float eps" + epilogue, TORCH_BOX(&linear)},
      {"conv", layer + "int[] geometry, Tensor? gains" + epilogue, TORCH_BOX(&conv)},
      {"group_norm", input + "int dims, int groups, Tensor affine, float eps" + epilogue,
       TORCH_BOX(&groupNorm)},
      {"elementwise", input + "int dims" + epilogue, TORCH_BOX(&elementwise)},
      {"pool", input + "int kind, int[] windows, bool ceil_mode" + epilogue, TORCH_BOX(&pool)},
      {"resize",
       input + "int dims, int kind, int[] sizes, bool are_factors, bool like_interpolate" + epilogue,
       TORCH_BOX(&resize)},
      {"cat",
       "(Tensor part0, Tensor? part1, Tensor? part2, Tensor? part3, Tensor? part4, Tensor? part5, Tensor? "
       "part6, Tensor? part7, Tensor? grid, int dims, int dim" +
           epilogue,
       TORCH_BOX(&cat)},
      {"norm", "(Tensor input, int norm, Tensor? affine, float eps) -> Tensor", TORCH_BOX(&norm)},
      {"attention",
       "(Tensor query, Tensor key, Tensor value, Tensor? mask, int masking, float fill, float? scale, bool "
       "is_causal, int repeats, bool may_round) -> Tensor",
       TORCH_BOX(&attention)},
      {"rotate", "(Tensor input, Tensor cos, Tensor sin) -> Tensor", TORCH_BOX(&rotate)},
      {"recurrent",
       "(Tensor input, Tensor? batch_sizes, Tensor hidden, Tensor? memory, Tensor weights, Tensor channels, "
       "int width, int "
       "cell, bool bidirectional, bool batch_first) -> (Tensor, Tensor, Tensor)",
       TORCH_BOX(&recurrent)},
      {"cell",
       "(Tensor input, Tensor hidden, Tensor? memory, Tensor weights, Tensor channels, int width, int cell) "
       "-> (Tensor, "
       "Tensor)",
       TORCH_BOX(&cell)},
      {"embedding", "(Tensor indices, Tensor table, int width, int bits) -> Tensor", TORCH_BOX(&embedding)},
      {"tied_embedding", "(Tensor indices, Tensor weight, Tensor channels, Tensor factors) -> Tensor",
       TORCH_BOX(&tiedEmbedding)},
      {"embedding_bag",
       "(Tensor indices, Tensor offsets, Tensor table, int width, int bits, int mode, Tensor? "
       "per_sample_weights, bool include_last_offset, int? padding_idx) -> Tensor",
       TORCH_BOX(&embeddingBag)},
  };
}

int64_t formatVersion(int64_t /*token*/) {
  return kFormatVersion;
}
std::string isa() {
  return std::string(activePath().name);
}

// A process may load two copies of this library, as from a package and beside a model. The first one serves.
bool isFirstCopy = true;

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(jitquant, library) {
  try {
    library.def("isa() -> str");
  } catch (const std::runtime_error&) {
    isFirstCopy = false;
    return;
  }
  // A file calls the one for its format, so that an older runtime refuses it with this name.
  library.def("needs_runtime_format_1(int token) -> int");
  for (const Registration& op : tensorOps()) library.def((op.name + op.signature).c_str());
}

STABLE_TORCH_LIBRARY_IMPL(jitquant, CompositeExplicitAutograd, library) {
  if (isFirstCopy)
    library.impl("isa", TORCH_BOX(&isa)).impl("needs_runtime_format_1", TORCH_BOX(&formatVersion));
}

STABLE_TORCH_LIBRARY_IMPL(jitquant, CPU, library) {
  for (const Registration& op : tensorOps()) {
    if (isFirstCopy) library.impl(op.name.c_str(), op.kernel);
  }
}

}  // namespace jitquant::runtime::ops
