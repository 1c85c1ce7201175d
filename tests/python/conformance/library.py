"""Containers and library modules."""

import torch
from support import batches, chain, conv, fc, images, module, rows, script, with_each
from torch import Tensor, nn
from torch.ao import quantization as aq

from conformance.cases import DYNAMIC, LINEAR, case, traced


@case(kernels={LINEAR: 2})
def containers_in_and_out():
    """Dicts, lists, tuples and Optionals go in and come out holding float tensors."""

    def forward(self, named: dict[str, Tensor], pair: tuple[Tensor, list[Tensor]], extra: Tensor | None):
        y, z = self.a(named["x"]), self.b(pair[1][0])
        if extra is not None:
            extra = extra + y
        return {"y": y}, [y, z], (z, pair[0]), extra

    inputs = [({"x": x}, (x + 1, [-x])) for (x,) in rows()]
    return script(forward), with_each(inputs, None, torch.randn(16, 8))


@case(kernels={LINEAR: 2})
def tuple_output():
    """A model that returns a tuple of two layers' outputs can be saved and loaded."""

    def forward(self, x):
        return self.a(x), self.b(x)

    return script(forward), rows()


@case(kernels={LINEAR: 2})
def list_returned_after_appends():
    """A feature list built with append is returned in float."""

    def forward(self, x):
        features = []
        for layer in self.layers:
            x = layer(x)
            features.append(x)
        return features

    return script(forward, layers=nn.ModuleList([fc(), fc()])), rows()


def recurrent(kind):
    def forward(self, x):
        return self.a(self.rnn(x)[0])

    return script(forward, rnn=kind(8, 8)), batches(5, 3, 8)


@case(mode="dynamic", kernels={DYNAMIC: 1, "aten::quantized_lstm": 1})
def lstm_dynamic():
    """An LSTM is quantized dynamically, as it is in eager mode."""
    return recurrent(nn.LSTM)


@case(kernels={LINEAR: 1})
def lstm_static():
    """An LSTM does not stop static quantization of the layer after it."""
    return recurrent(nn.LSTM)


def attention():
    def forward(self, x):
        return self.attention(x, x, x)[0]

    return module(forward, attention=nn.MultiheadAttention(8, 2)), batches(5, 3, 8)


@case(mode="dynamic", kernels={DYNAMIC: 2})
def attention_dynamic():
    """The projections of a scripted MultiheadAttention are quantized."""
    model, inputs = attention()
    return torch.jit.script(model), inputs


@case(kernels={LINEAR: 2})
def attention_static_traced():
    """The projections of a traced MultiheadAttention are quantized."""
    return traced(*attention())


@case(mode="dynamic", kernels={DYNAMIC: 2})
def transformer_layer_dynamic():
    """At least the feed-forward layers of a scripted encoder layer are quantized."""
    return chain(nn.TransformerEncoderLayer(8, 2, 16)), batches(5, 3, 8)


@case(mode="dynamic", kernels={DYNAMIC: 4})
def transformer_traced_per_channel():
    """A traced token encoder is quantized with the per-channel dynamic qconfig."""
    model = nn.Sequential(nn.Embedding(10, 8), nn.TransformerEncoderLayer(8, 2, 16))
    return traced(model, [(torch.randint(10, (5, 3)),)], {"": aq.per_channel_dynamic_qconfig})


@case(mode="dynamic", kernels={DYNAMIC: 1}, min_sqnr=50)
def fp16_linear_beside_conv():
    """float16 dynamic quantization leaves a conv working."""
    return chain(conv(), fc()), images(), {"": aq.float16_dynamic_qconfig}


@case(mode="dynamic", kernels={DYNAMIC: 1})
def dynamic_leaves_conv_exact():
    """Dynamic quantization does not round the weights of a conv that it leaves in float."""

    def forward(self, x):
        return self.a(x), self.b(x)[:, 1:]

    layer = conv(bias=False)
    layer.weight[0] *= 100
    return script(forward, b=layer), images()
