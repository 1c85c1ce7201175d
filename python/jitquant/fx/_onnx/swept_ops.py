"""The ops whose ONNX is compared with torch by `python -m onnx_sweep`, which also checks this list."""

from __future__ import annotations

from torch.export import ExportedProgram

from jitquant.fx._aten.nodes import all_nodes, op_name
from jitquant.fx._aten.ops import names


def ops_in(program: ExportedProgram) -> set[str]:
    """Its ATen ops. A name covers every overload and the in-place form."""
    return {op_name(node) for node in all_nodes(program.graph_module)} - {"", "getitem"}


SWEPT_OPS = names("""
    __and__ __lshift__ __or__ __rshift__ __xor__ _assert_scalar _assert_tensor_metadata _conj
    _convolution_mode _unique2 _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d _weight_norm abs acos acosh adaptive_avg_pool1d
    adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d add
    addbmm addcdiv addcmul addmm addmv addr affine_grid_generator alias all alpha_dropout amax amin aminmax
    angle any arange argmax argmin argsort argwhere as_strided asin asinh atan atan2 atanh atleast_1d
    atleast_2d atleast_3d avg_pool1d avg_pool2d avg_pool3d baddbmm batch_norm bernoulli bilinear
    binary_cross_entropy_with_logits bincount bitwise_and bitwise_left_shift bitwise_not bitwise_or
    bitwise_right_shift bitwise_xor blackman_window bmm broadcast_tensors broadcast_to bucketize cat ceil
    celu channel_shuffle chunk clamp clamp_max clamp_min clone col2im column_stack complex constant_pad_nd
    contiguous conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d copy copysign cos
    cosh cosine_similarity count_nonzero cross cross_entropy_loss cumprod cumsum deg2rad detach diag
    diag_embed diagonal diff div dot dropout dstack einsum elu embedding embedding_bag empty empty_like eq
    erf erfc exp exp2 expand expand_as expm1 eye feature_alpha_dropout feature_dropout fft_fft fft_fft2
    fft_ifft fft_ifft2 fft_irfft fft_irfft2 fft_rfft fft_rfft2 fft_rfftn fill flatten flip fliplr flipud
    floor floor_divide fmax fmin fmod frac full full_like gather ge gelu glu grid_sampler group_norm gru gt
    hamming_window hann_window hardshrink hardsigmoid hardswish hardtanh heaviside histc hstack huber_loss
    hypot im2col imag index index_add index_copy index_fill index_put index_select inner instance_norm
    isclose isfinite isinf isnan isneginf isposinf item kl_div kron l1_loss layer_norm le leaky_relu lerp
    linalg_cross linalg_det linalg_matrix_norm linalg_norm linalg_vecdot linalg_vector_norm linear linspace
    log log10 log1p log2 log_sigmoid log_softmax logaddexp logaddexp2 logcumsumexp logdet logical_and
    logical_not logical_or logical_xor logit logspace logsumexp lstm lt mH mT masked_fill masked_scatter
    masked_select matmul max max_pool1d_with_indices max_pool2d max_pool2d_with_indices max_pool3d
    max_pool3d_with_indices max_unpool2d maximum mean meshgrid min minimum mish mm movedim mse_loss mul
    multinomial mv nan_to_num nanmean nansum narrow ne neg new_empty new_full new_ones new_zeros nll_loss_nd
    nonzero nonzero_numpy normal numpy_T one_hot ones ones_like outer pad pairwise_distance permute
    pixel_shuffle pixel_unshuffle positive pow prelu prod rad2deg rand rand_like randint randint_like randn
    randn_like ravel real reciprocal reflection_pad1d reflection_pad2d reflection_pad3d relu relu6 remainder
    repeat repeat_interleave replication_pad1d replication_pad2d replication_pad3d reshape reshape_as
    resolve_conj rms_norm rnn_relu rnn_tanh roll rot90 round rsqrt rsub scalar_tensor
    scaled_dot_product_attention scatter scatter_add scatter_reduce select select_scatter selu sgn sigmoid
    sign signbit silu sin sinc sinh slice slice_scatter smooth_l1_loss softmax softplus softshrink sort
    special_entr special_ndtr split split_with_sizes sqrt square squeeze stack std std_mean stft sub sum
    sym_numel sym_size t take take_along_dim tan tanh tensor_split tensordot threshold tile to topk trace
    transpose tril triu trunc type_as unbind unflatten unfold uniform unique_consecutive unique_dim
    unsafe_chunk unsqueeze upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d
    upsample_nearest2d upsample_nearest3d upsample_trilinear3d var var_mean view view_as view_as_complex
    view_as_real vstack where xlogy zero zeros zeros_like
""")
