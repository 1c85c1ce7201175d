"""What ATen ops do with their arguments. A name covers every overload and the in-place form."""

from __future__ import annotations


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


LIKE = names("""
    empty_like zeros_like ones_like full_like rand_like randn_like randint_like
    new_empty new_zeros new_ones new_full
""")
EMPTY = names("empty_like new_empty new_empty_strided empty empty_permuted empty_strided")
CONSTANT_FACTORY = names("full zeros ones fill zero scalar_tensor")
EXACT = CONSTANT_FACTORY | names("zeros_like ones_like full_like randint_like new_zeros new_ones new_full")

# These read only the shape, dtype and layout of their first argument...
SHAPE_OF_SELF = LIKE | names("""
    new_empty_strided sym_size sym_numel sym_stride sym_storage_offset _assert_tensor_metadata
    copy fill zero normal_functional uniform exponential random cauchy geometric log_normal
""")
# ...and these, of their argument `other`.
SHAPE_OF_OTHER = names("expand_as view_as reshape_as type_as to")

TRANSPOSED_CONV = names("conv_transpose1d conv_transpose2d conv_transpose3d")
CONV = TRANSPOSED_CONV | names("conv1d conv2d conv3d convolution _convolution")
WEIGHTED = CONV | {"linear"}
BATCH_NORM = names("""
    batch_norm native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training
""")
NORM = BATCH_NORM | names("""
    layer_norm native_layer_norm group_norm native_group_norm instance_norm rms_norm
""")

RESHAPE = names("""
    view view_as _unsafe_view reshape reshape_as unflatten squeeze unsqueeze expand expand_as broadcast_to
    select slice narrow split split_with_sizes tensor_split chunk unbind transpose t swapaxes movedim
    diagonal unfold as_strided
""")
COPY = names("permute flatten clone contiguous alias detach lift_fresh_copy")
CAST = names("to _to_copy type_as")
# The result is the first argument with some of its elements replaced.
WRITE = names("""
    slice_scatter select_scatter diagonal_scatter as_strided_scatter index_put index_copy index_fill
    index_add masked_fill masked_scatter scatter scatter_add scatter_reduce put
""")
JOIN = names("cat concat concatenate stack hstack vstack where")
