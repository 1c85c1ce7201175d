"""The cases: one Python expression a line, over the names of inputs.py.

`{a|b}` stands for a case with each choice. `w(4, 3)` is a weight of that shape, and `layer("GRU", 8, 6)` a module.
A line ends in `# refused` if the export may refuse it, and in `# fixes sizes` if its file may take only the
example's sizes.
"""

# ruff: noqa: E501

import itertools
import re
from typing import NamedTuple


class Family(NamedTuple):
    name: str
    is_pointwise: bool = False
    takes_inf_and_empty: bool = False
    handles_nan: bool = False
    is_random: bool = False
    is_scripted: bool = False  # The others are traced.


class Case(NamedTuple):
    number: int
    family: Family
    text: str
    may_be_refused: bool
    fixes_sizes: bool

    def __str__(self):
        return f"{self.family.name}: {self.text}"


POINTWISE = """
torch.{abs|neg|negative|absolute|positive|sign|sgn|signbit|square|reciprocal|sqrt|rsqrt|exp|exp2|expm1}(x)
torch.{log|log2|log10|log1p|sin|cos|tan|asin|acos|atan|sinh|cosh|tanh|asinh|acosh|atanh|sinc|erf|erfc}(x)
torch.{ceil|floor|round|trunc|fix|frac|sigmoid|relu|deg2rad|rad2deg|angle|logical_not}(x)
torch.special.{expit|expm1|log1p|erf|erfc|ndtr|entr|exp2|sinc}(x)
torch.round(x, decimals={2|-1})
torch.logit(prob{|, 1e-3})
F.{relu6|elu|selu|celu|gelu|silu|mish|hardswish|hardsigmoid|hardtanh|leaky_relu|logsigmoid}(x)
F.{softplus|softsign|hardshrink|softshrink}(x)
F.rrelu(x)  # refused
F.{relu|silu|hardswish|hardtanh|leaky_relu|elu}(x * 2, inplace=True)
F.gelu(x, approximate='tanh'), F.softplus(x, 2, 5), F.celu(x, 0.3), F.hardtanh(x, 0, 3), F.threshold(x, 0.5, -2)
torch._C._nn.elu(x, 0.75, 3, 2), F.hardshrink(x, 1), F.leaky_relu(x, 2)
F.prelu(img, w({1|4}))
torch.{log1p|expm1|tanh|erf|sinh|asinh|atanh}(x) * 1e6
F.{dropout|alpha_dropout|dropout2d|feature_alpha_dropout}(img, 0.5, False)
torch.{add|sub|rsub|mul|div|true_divide|multiply|divide|subtract|floor_divide|remainder|fmod}(x, {y|0.1})
torch.{pow|atan2|maximum|minimum|max|min|hypot|logaddexp|logaddexp2|xlogy|copysign|heaviside}(x, y)
torch.{eq|ne|lt|le|gt|ge}(x, {y|0.5})
torch.{greater|less|greater_equal|less_equal|not_equal|logical_and|logical_or|logical_xor|isclose}(x, y)
torch.{add|sub}(x, v, alpha=2.5)
torch.div(x, {y|-0.3}, rounding_mode={'floor'|'trunc'|None})
x ** {2|3|0.5|-1|0|-0.5}
2 ** x, 1 - x, 3 / x, torch.remainder(5, x), x * s
x.clone().{add_|sub_|mul_|div_|copy_}(v)
x.clone().{log1p_|sigmoid_|tanh_|exp_|zero_}()
x.clamp({-1, 1|None, 0.5|0|2, 1|y|-y.abs(), y.abs()})
x.{clamp_min|clamp_max|clip}({0.5|y})
torch.{addcmul|addcdiv}(x, y, v, value=0.5)
torch.lerp(x, y, {0.3|0.8|prob})
torch.where(mask, {x, y|x, 0.0|-inf, y|1.0, 0.0|i, 2|i, x|other_mask, ~other_mask})
x.masked_fill(mask, {-inf|-1e9|s})
torch.fake_quantize_per_tensor_affine(x, 0.03, 3, 0, 255)  # refused
"""

DTYPES = """
{u8|i|mask} {/ 255.0|* 0.5|+ 1|/ 2|> 0.5}
{u8|i|i.int()} {+|-|*|/|//|%|&|^} {j|3}
i {//|%} -7, 100 {//|%} j
torch.div({i|i.int()|u8}, j.abs(), rounding_mode={'floor'|'trunc'})
torch.div(i, j, rounding_mode='trunc'), i.fmod(j), i.bitwise_or(j), i.bitwise_and(6), i.bitwise_xor(j), i.__or__(j)
{i|i.int()|u8} {<<|>>} 3
torch.{bitwise_left_shift|bitwise_right_shift}(i, places)
j ** 2, 2 ** places, j ** places.clamp(max=3), j ** 0.5
torch.{abs|neg|sign|relu|floor|round|ceil|sqrt|sigmoid|bitwise_not|logical_not|signbit|isfinite}(i)
torch.{maximum|minimum|eq|lt|atan2|logical_and}(i, {j|x})
i.clamp({-3, 3|0.5}), u8.clamp(3, 200), F.hardtanh(i, -2, 2)
mask {&|^|+|*|==|!=|<|>=} other_mask
mask.__or__(other_mask), ~mask, ~u8, mask * x, mask + i, torch.maximum(mask, other_mask), 1 - mask.float()
mask.masked_fill(other_mask, 1), i.masked_fill(mask, -1), u8.masked_fill(mask, 3)
x.clamp(-99, 99).{long|int|bool|double|half}()
{i|u8|mask}.{float|bool|int}()
x.type_as(y.double()), i.to(x), x.to('cpu'), (prob * 255).to(torch.uint8)
torch.{exp|log1p|expm1|sigmoid|tanh|floor}(x.double())
x.double() * 0.1, x.double() % 0.3, x.double() + y, F.logsigmoid(x.double())
torch.{sigmoid|log1p|relu}(x.half().abs())
"""

NANS = """
torch.{isnan|isinf|isfinite|isposinf|isneginf|nan_to_num|nansum|nanmean}(nans)
nans.nan_to_num(1.0, 2.0, -3.0), nans != nans, nans.nansum(1), torch.isclose(nans, nans, equal_nan=True)
torch.{fmax|fmin}(nans, x)
torch.where(nans.isnan(), x, nans), nans.masked_fill(mask, 0), nans.diagonal(), nans.tril()
torch.baddbmm(nans[None], x[None], (y.t() @ y)[None] * 0, beta=0)
torch.addmm(nans, x, (y.t() @ y) * 0, beta=0), torch.addmv(nans[:, 0], x, v * 0, beta=0)
"""

REDUCTIONS = """
stack.{sum|mean|amax|amin|logsumexp}({-1|(0, 2), True|1})
x.{sum|mean|amax|amin|max|min|argmax|argmin|var|std|norm|count_nonzero}()
x.{sum|mean|argmax|argmin|var|norm}(dim=None, keepdim=True)
stack.{max|min|argmax|argmin|prod|var|std}({1|-1, keepdim=True})
s.{sum|mean|max|argmax|cumsum|softmax|logsumexp}(0)
x.{sum|mean|cumsum|softmax|log_softmax|prod}(1, dtype=torch.float64)
{mask|u8|i.int()}.{sum|cumsum|amax|max}(1)
{mask|i.int()}.{any|all}(1)
mask.sum(), mask.any(), mask.all(), mask.max(), i.sum(), i.max(), u8.sum(), j[:2].prod(0), j[:2].int().prod(0), u8.argmax(1)
(stack > 0).{any|all}({(0, 2)|-1, True})
torch.{var_mean|std_mean|aminmax}(stack, dim=1)
stack.{var|std}((1, 2), correction={0|2})
stack.{softmax|log_softmax|cumsum|logcumsumexp}({1|-1})
F.softmin(x, 1), x.count_nonzero(1), prob.prod(), x.diff(), x.diff(2, 0), x.trace()
prob.cumprod(1)
torch.linalg.vector_norm(stack, {0|1|2|3|0.5|-1|inf|-inf}, {1|None, True})
stack.norm({'fro', (1, 2)|1, -1, True}), torch.linalg.norm(x, dim=1), torch.linalg.matrix_norm(stack)
F.normalize(stack, {2|1}, {1|-1})
x.sort({0|-1, True})[0], distinct.sort({0|-1, True}), distinct.argsort()
x.sort(stable=True, descending={True|False})
x.topk({3|2, 0, False})[0], distinct.topk(3), i.topk(2)[0], distinct.topk(distinct.size(1) // 2)
x.{median|mode|cummax|cummin}(1)[0]  # refused
x.kthvalue(2)[0]  # refused
"""

PRODUCTS = """
x @ {y.t()|v}, v @ v, stack @ v, stack @ stack.mT, x.t() @ stack
x.mm(y.t()), stack.bmm(stack.transpose(1, 2)), x.mv(v), v.dot(v), v.outer(v), x.inner(y), places @ places.t()
torch.addmm(x[:, 0], x, y.t(){|, beta=0.5, alpha=2})
torch.{baddbmm|addbmm}(x[:, 0], stack, stack.mT{|, beta=0.5, alpha=2})
torch.addmv(x[:, 0], x, v, beta=2, alpha=3), torch.addr(v, v, v, beta=2, alpha=3)
torch.einsum({'bhw,w->bh', stack, v|'bij,bkj', stack, stack|'...w,hw->...h', img, x|'i j -> j', x})
torch.einsum('bhqd,bhkd->bhqk', query, key), torch.einsum('ii->i', x @ y.t()), torch.einsum('ij,kj,j->ik', x, y, v)
torch.{tensordot(stack, x)|kron(w(2, 2), x)|linalg.vecdot(x, y)}  # fixes sizes
F.linear({tokens|tokens[0]|tokens[0, 0]}, w(3, 8){|, w(3)})
F.bilinear(tokens, tokens, w(3, 8, 8), w(3))
torch.cross(x[:, :3], y[:, :3], dim=1), torch.linalg.cross(x[:3], y[:3], dim=0)
F.cosine_similarity(x, y), F.pairwise_distance(x, y)
torch.cdist(x, y + 1{|, 1})  # refused
torch.linalg.det(prob[:3, :3] + torch.eye(3)), torch.logdet(prob[:3, :3] + 3 * torch.eye(3))
torch.linalg.inv(prob[:3, :3] + 3 * torch.eye(3))  # refused
F.{mse_loss|l1_loss|smooth_l1_loss|huber_loss}(x, y, reduction={'none'|'mean'|'sum'})
F.{cross_entropy|nll_loss}(x[:, :4], labels, {None|w(4).abs()}, ignore_index=1, reduction={'none'|'mean'|'sum'})
F.binary_cross_entropy_with_logits(x, prob), F.kl_div(x, prob, reduction='batchmean')
F.cross_entropy(x, {labels, label_smoothing=0.1|prob})  # refused
"""

LAYERS = """
F.conv1d({seq|seq[0]}, w(6, 2, 3), {None, 2, 1, 1|w(6), 1, 'same', 2}, 2)
F.conv2d({img|img[0]}, w(6, 4, 2, 3), {None|w(6), (2, 1), (0, 2), (1, 2)|w(6), 1, 'same'|None, 1, 'valid'|None, [2], [1], [1]})
F.conv3d({vol|vol[0]}, w(4, 1, 3, 3, 3), {None, 2, 1|w(4), 1, 'same'}, 1, 4)
F.conv_transpose1d(seq, w(4, 3, 3), {None|w(6), 2, 1, 1, 2, 2})
F.conv_transpose2d({img|img[0]}, w(4, 3, 3, 2), {None, 2|w(6), (3, 2), (1, 0), (2, 1), 2})
F.conv_transpose3d(vol, w(4, 3, 2, 2, 2), w(3), 2)
F.conv_transpose1d(seq, w(4, 3, 3), output_padding=1, dilation=2)  # refused
F.batch_norm({seq|img|img[:, :, 0, 0]}, w(4), w(4).abs(){|, w(4), w(4)})
F.{batch_norm(img, None, None, training=True)|instance_norm(img)|instance_norm(seq, weight=w(4), bias=w(4))}
F.instance_norm(img, w(4), w(4).abs(), use_input_stats=False)
F.layer_norm(tokens, [8]{|, w(8), w(8), 1e-12}), F.layer_norm(img, img.shape[2:])
F.group_norm({seq|img}, {1|2, w(4), w(4)})
F.rms_norm(tokens, [8]{|, w(8), 1e-6})
F.local_response_norm(img, 3), F.glu(img, 1)
torch._weight_norm(x, y[:, :1])
F.embedding({places|index|places.int()}, w(40, 3){|, 2})
F.embedding_bag({places, w(40, 3)|index, w(40, 3), torch.tensor([0, 0, 1])}, mode={'sum'|'mean'|'max'}{|, padding_idx=2})
F.embedding_bag(places, w(40, 3), mode='sum', per_sample_weights=x)
F.embedding_bag(index, w(40, 3), torch.arange(2) * index.size(0), mode={'sum'|'mean'|'max'}, include_last_offset=True)
layer('{LSTM|GRU}', 8, 6{|, 2, batch_first=True, bidirectional=True|, bias=False})(tokens.tanh())
layer('{LSTMCell|GRUCell|RNNCell}', 8, 6)(tokens[0].tanh())
layer('RNN', 8, 6, batch_first=True, nonlinearity={'tanh'|'relu'})(tokens.tanh())  # fixes sizes
layer('LSTM', 8, 6, proj_size=3)(tokens.tanh())  # refused
F.scaled_dot_product_attention(query, key, key{|, mask|, x.masked_fill(~mask, -inf)|, mask[1:2]|, is_causal=True|, scale=-0.1})
F.scaled_dot_product_attention({query[0], key[0], key[0]|query[0, 0], key[0, 0], key[0, 0]|query[None], key[:1], key[:1]}, mask)
F.scaled_dot_product_attention(query, key[:, :{1|2}], key[:, 2:, :, :3], {mask|is_causal=True}, enable_gqa=True)
layer('MultiheadAttention', 8, 2, batch_first=True)(query[:, 0], key[:, 0], key[:, 1], {attn_mask=x|need_weights=False})[0]
layer('TransformerEncoderLayer', 8, 2, 16, batch_first=True)(tokens.tanh())  # refused
"""

POOLS = """
F.{max_pool1d|avg_pool1d}({seq|seq[0]}, {2|3, 2, 1, ceil_mode=True})
F.{max_pool2d|avg_pool2d}({img|img[0]}, {2|(3, 2), (2, 1), (1, 0)|3, 2, 1, ceil_mode=True|2, 2, 1, ceil_mode=True|[3], [2]})
F.{max_pool3d|avg_pool3d}(vol, {2|3, 2, 1, ceil_mode=True})
F.avg_pool2d(img, 3, 2, 1, {True|False}, False)
F.avg_pool2d(img, 2, divisor_override=3)  # refused
F.max_pool2d(img, 2, 1, 0, 2)
F.{max_pool1d(seq|max_pool2d(img|max_pool3d(vol}, {2|3, 2, 1, ceil_mode=True}, return_indices=True)
F.{adaptive_avg_pool1d(seq|adaptive_avg_pool2d(img|adaptive_avg_pool3d(vol}, {1|5|12})
F.{adaptive_max_pool1d(seq|adaptive_max_pool2d(img|adaptive_max_pool3d(vol}, {1|5|12}, True)
F.{adaptive_avg_pool2d|adaptive_max_pool2d}({img|img[0]}, (3, 5))
F.adaptive_avg_pool2d(img, (img.size(2), 2))
F.adaptive_max_pool2d(img, (img.size(2), 2))  # fixes sizes
F.{lp_pool1d(seq|lp_pool2d(img}, 2, 2)
aten.max_unpool2d(*F.max_pool2d(img[..., :4, :6], 2, return_indices=True), (4, 6))  # fixes sizes
F.unfold(img, {2|(3, 2), (1, 2), (1, 0), (2, 1)})
F.unfold(img[0], 2)  # refused
F.fold(F.unfold(img, {2|3, 1, 1, 2}), img.shape[2:], {2|3, 1, 1, 2})
F.interpolate({seq|img|vol}, {size=7|scale_factor=2|scale_factor=0.6}, mode={'nearest'|'nearest-exact'})
F.interpolate({seq, mode='linear'|img, mode='bilinear'|img, mode='bicubic'|vol, mode='trilinear'}, {size=7|scale_factor=2.1}, align_corners={True|False})
F.interpolate(img, {size=4|scale_factor=0.6|size=13}, mode={'bilinear'|'bicubic'}, antialias=True)
F.interpolate(img, {size=4, mode='area'|size=x.shape[::-1], mode='bilinear'|scale_factor=1.5, recompute_scale_factor=True})
F.grid_sample(img, grid, {'bilinear'|'nearest'|'bicubic'}, {'zeros'|'border'|'reflection'}, {True|False})
F.affine_grid(img[:, 0, :2, :3], img.shape, {True|False})  # fixes sizes
"""

SHAPES = """
stack.{flatten|squeeze|unsqueeze}({0|1|-1})  # fixes sizes
img.flatten({|1|2|1, 2|0, -2})
img.view(img.size(0), -1), img.reshape(img.size(0), 2, 2, img.size(2), img.size(3)), x.view_as(y), x.t().reshape_as(y), x.ravel()
img.unflatten(1, (2, -1)), x[None, :, None].squeeze((0, 2)), x[:, None].squeeze(1), x[None].squeeze()
img.permute(0, -1, 1, 2), img.transpose(1, -1), img.movedim(1, 3), img.swapaxes(0, 2), x.t(), x.T, stack.mT, stack.mH, v.t()
img.contiguous(memory_format=torch.channels_last), x.t().contiguous(), x.clone(), x.detach(), x[...]
v.expand(3, -1), v.expand_as(stack), s.expand(x.size(0), 2), v.broadcast_to(x.shape), torch.broadcast_tensors(v, stack)
x.repeat(2, 1, 3), x.tile(2), v.repeat(x.size(0), 1), torch.atleast_1d(s), torch.atleast_2d(v), torch.atleast_3d(x)
x.repeat_interleave({2|3, 0|2, -1|v.size(0), 0})
v.repeat_interleave(places[0])
x[{1|-1|1:|:-2|::2|1:-1:3|:, -3:|:, 5:100|4:2|None, ..., 1|:x.size(0) // 2|x.size(0) - 1}]
x.narrow({0, 1, 3|-1, -3, 3|1, -4, 2|1, 1, x.size(1) - 2})
img.{chunk(2, 1)|chunk(3, 1)|split(3, 1)|split([1, 3], 1)|unbind(1)|tensor_split(3, 1)|tensor_split([2, 5], -1)}  # fixes sizes
x.{chunk(2, 1)|chunk(3)|split(4, 1)|unbind()|tensor_split(3, 1)|split([2, x.size(0) - 2])}  # fixes sizes
torch.{cat|concat|concatenate|stack}([x, y, i], {0|-1})
torch.{hstack|vstack|dstack|column_stack}([x, y])
torch.cat([torch.empty(0), x, x[:, :0]], 1), torch.cat([mask, other_mask]), torch.cat([stack, stack], 1)
torch.meshgrid(v, x[:, 0], indexing={'ij'|'xy'})
stack.flip({0|1, -1}), x.fliplr(), x.flipud(), x.rot90()
stack.roll({1|-2, 1|(1, 13), (1, -1)})
x.{tril|triu}({|1|-2}), mask.{tril|triu}(1)
stack.diagonal({0, 1, 2|2, -1, 1|-1, 1, 2|20, 1, 2})
{v.diag()|x.diag(1)|x.diag_embed()}  # fixes sizes
x.unfold({0, 3, 2|-1, 2, 1})
x.as_strided((2, 3), {(3, 1)|(1, 2), 4})
x{.t()|[1:]}.as_strided((2, 3), (3, 1), 2)  # refused
F.pixel_shuffle({img|img[0]}, 2), F.pixel_unshuffle(img[0, :, :4, :6], 2), F.channel_shuffle(img, 2)
F.pad(img, {(1, 2)|(0, 1, 2, 0), value=-inf|(-1, 2, 1, -2)|(0, img.size(2) % 4)|(0, 0, 0, 0, 1, 1)})
F.pad({seq, (2, 3)|img, (1, 2, 3, 0)|img, (-2, 5, 1, -1)|vol, (1, 1, 2, 0, 0, 1)|img, (0, img.size(2) % 4, 0, 0)}, {'reflect'|'replicate'|'circular'})
aten.{reflection_pad1d(seq, (2, 1))|reflection_pad2d(img, (2, 1, 0, 3))|reflection_pad3d(vol, (1,) * 6)|constant_pad_nd(i, (1, -1), 3)}
aten.{replication_pad1d(seq, (2, 1))|replication_pad2d(img, (2, 1, 0, 3))|replication_pad3d(vol, (1,) * 6)}
"""

INDEXING = """
img[{:, :, index|..., index - 3|:, :, index, index|:, :, index[:, None], index|:, labels, :, labels|:, :, places, 1}]
img[:, :, {mask|rows|rows, 2|rows, labels[:1]}]
x[mask], x[rows], x[mask].sum(), x[x > 1e9].reshape(-1, 1), x.masked_select(mask), i[index.int()]
assigned(img, (ALL, ALL, {unique|unique, unique|unique[:, None], unique|mask|rows|1|slice(1, -1, 2)}), {2.0|s})
assigned(x, {unique, y[unique]|mask, y[mask]|rows, v|(ALL, unique), y[:, :1]|(ALL, -1), y[:, 0]|slice(2, None), v})  # fixes sizes
aten.index_put(x, {[unique], y[unique]|[rows], v|[None, unique], y[:, :1]})
assigned(mask, unique, True), assigned(i, mask, 0)
x.index_put({(index,), v|(index, index), s|(mask,), s}, accumulate=True)
x.gather({0, places|1, places|-1, places[:3, :2]})
x.{take_along_dim(order, 1)|take(index)}  # fixes sizes
x.index_select({0|-1}, index)
x.scatter({1, order, y|1, order[:3, :2], y|0, places, 2.5})
x.scatter_add({0, places|1, places[:3, :2]}, y)
x.scatter_reduce({0|1}, places, y, {'sum'|'prod'|'mean'|'amax'|'amin'}, include_self={True|False})
i.scatter_reduce(1, places, j, {'mean'|'amax'})
x.scatter(1, places, {y|2.0}, reduce={'add'|'multiply'})  # refused
x.index_add(0, index, y[index]{|, alpha=2}), x.index_copy(1, unique, y[:, unique]), x.index_fill(1, index, -1)
x.index_reduce(0, index, y[index], 'prod')  # refused
x.masked_scatter(mask, y), x.select_scatter(v, 0, -1), x.slice_scatter(y[:, 1::2], 1, 1, None, 2)
x.clone().fill_diagonal_(0)  # refused
x.nonzero(), mask.nonzero(as_tuple=True), torch.where(mask), mask.argwhere()
F.one_hot(labels, 5)
torch.isin(places, index)  # refused
torch.bucketize(x, torch.tensor([-1, 0, 0.5, 2]), right={True|False})
torch.searchsorted(v.sort()[0], x)  # refused
places.unique({|return_inverse=True, return_counts=True|dim=0})
index.unique_consecutive(return_counts=True)
index.bincount({|minlength=12})
x.histc(4, -1, 1)
"""

FACTORIES = """
torch.{zeros|ones}(x.size(0), 3{|, dtype=torch.bool|, dtype=torch.long})
torch.full(x.shape, {2.5|-inf|3})
torch.{zeros_like|ones_like}({x|i|x, dtype=torch.bool}), torch.full_like({x|i}, 2.5)
x.new_zeros(x.size(0)), i.new_ones(2, x.size(1)), x.new_full(x.shape, 3), x.new_empty(x.shape).fill_(s)
torch.empty_like(x).fill_(2), torch.empty(x.shape).zero_(), torch.scalar_tensor(2.5) * x, torch.tensor([1.0, 2.0]) * s
torch.arange({x.size(1)|2, x.size(1)|x.size(1), 0, -2|0, x.size(1), 0.3}{|, dtype=torch.float32})
torch.arange(x.size(1), dtype=torch.int32), torch.arange(0, 1, 0.1) * s
torch.linspace(-1, 1, {x.size(1)|5|1}) + x.sum() * 0  # fixes sizes
torch.eye(x.size(0){|, x.size(1)})
torch.logspace(0, 2, 5) * s
torch.{hann_window|hamming_window|blackman_window}(x.size(1){|, False}) + x  # fixes sizes
torch.hamming_window(x.size(1), True, 0.6{|, 0.3}) + x  # fixes sizes
"""

SPECTRA = """
torch.stft(wave, 16, {4, window=w(16)|window=w(12), win_length=12, center=False|normalized=True, onesided=False}, return_complex=True)
torch.stft(wave[0], 16, 8, window=torch.hann_window(16), return_complex={True|False})
torch.fft.{rfft|fft|rfft2|fft2|ifft|rfftn}(stack{|, norm='ortho'|, norm='forward'})
torch.fft.{rfft|fft}(x, {8|12, 0})
torch.fft.irfft(torch.fft.rfft(x){|, x.size(1), norm='ortho'})
torch.fft.irfft(torch.fft.rfft(x), 7)  # fixes sizes
torch.fft.irfft(torch.fft.rfft(x), 14)  # refused
torch.fft.irfft2(torch.fft.rfft2(stack)), torch.fft.ifft2(torch.fft.fft2(stack)).real
torch.fft.{fftshift|ifftshift}(x)  # refused
torch.complex(x, y).{abs()|angle()|real|imag|conj().resolve_conj()|sum(1)|t()|flip(-1)|reshape(-1)}
torch.complex(x, y).mean(-1)  # fixes sizes
torch.complex(x, y) {+|-|*|/} {torch.complex(y, x + 2)|2.5|(prob + 1)}
torch.view_as_real(torch.view_as_complex(tokens.unflatten(-1, (4, 2))) * torch.polar(w(4), w(4)))
"""

RANDOM = """
torch.{rand_like|randn_like}(img)
torch.{rand|randn}(img.shape)
torch.randint({5|-3, 3}, img.shape), torch.randint_like(img, {5|-3, 3})
torch.bernoulli(torch.full_like(img, 0.3)), torch.empty_like(img).bernoulli_(0.3)
torch.empty_like(img).{normal_|uniform_}(1, 3)
torch.normal({torch.ones_like(img), 2.0|1.0, torch.ones_like(img)|torch.ones_like(img), torch.ones_like(img)})
F.dropout(torch.ones_like(img), 0.5, True)
torch.multinomial(torch.ones_like(img).flatten(0, 2), 10, True)
torch.multinomial(torch.ones_like(x), 3)  # refused
"""

SCRIPTED = """
x {+|-|*|/|//|%|**|<|==} 2
torch.full([1], {-x.size(1) // 4|-x.size(1) % 4|(x.size(0) - 20) // x.size(1)|x.size(0) / x.size(1)|x.size(1) ** -0.5})
torch.full([1], {int(x.size(1) * 2.1)|int(x.size(1) / 0.3)|int(-x.size(1) * 0.7)|max(x.size(0), x.size(1))|min(x.size(0), 10)})
x[:math.ceil(x.size(0) / 3)], x[:math.floor(x.size(0) * 0.7)], x / math.sqrt(x.size(1)), x * x.numel() + len(x)
x + 1 if {x.size(0) > 8|x.size(1) % 4 == 2 and not x.size(0) < 8|bool(x.max() > 2)} else x * 2
x * x[0, 0].item(), x + int(places.max()), torch.tensor([x.size(0), 2]), x[int(places[0, 0])]
x.roll(x.size(1) // 2, 1)  # refused
"""

FAMILIES = {
    Family("pointwise", is_pointwise=True, takes_inf_and_empty=True): POINTWISE,
    Family("dtypes", is_pointwise=True): DTYPES,
    Family("nans", handles_nan=True): NANS,
    Family("reductions", takes_inf_and_empty=True): REDUCTIONS,
    Family("products"): PRODUCTS,
    Family("layers"): LAYERS,
    Family("pools"): POOLS,
    Family("shapes", is_pointwise=True, takes_inf_and_empty=True): SHAPES,
    Family("indexing", takes_inf_and_empty=True): INDEXING,
    Family("factories"): FACTORIES,
    Family("spectra"): SPECTRA,
    Family("random", is_random=True): RANDOM,
    Family("scripted", is_pointwise=True, is_scripted=True): SCRIPTED,
}


def expand(template):
    """Groups with the same text take the same choice."""
    groups = list(dict.fromkeys(re.findall(r"\{.*?\}", template)))
    for choices in itertools.product(*(group[1:-1].split("|") for group in groups)):
        text = template
        for group, choice in zip(groups, choices, strict=True):
            text = text.replace(group, choice)
        yield text


def all_cases():
    numbers = itertools.count()
    for family, lines in FAMILIES.items():
        for line in lines.strip().splitlines():
            template, _, remark = line.partition("  # ")
            for text in expand(template):
                yield Case(next(numbers), family, text, remark == "refused", remark == "fixes sizes")


CASES = list(all_cases())
