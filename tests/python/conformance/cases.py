"""What a case is, the registry of cases, and the builders that several topics share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from support import (
    bag_inputs,
    bag_qconfig,
    module,
)
from torch import nn

CASES = {}

LINEAR, DYNAMIC, FP16 = "quantized::linear", "quantized::linear_dynamic", "quantized::linear_dynamic_fp16"
CONV1D, CONV2D, DECONV = "quantized::conv1d", "quantized::conv2d", "quantized::conv_transpose2d"
ADD, MUL, CAT = "quantized::add", "quantized::mul", "quantized::cat"
BAG8, BAG4 = "quantized::embedding_bag_byte", "quantized::embedding_bag_4bit"


@dataclass
class Case:
    build: Callable
    mode: str = "static"  # or "dynamic"
    kernels: dict = field(default_factory=dict)  # node kind prefix -> least count
    at_most: dict = field(default_factory=dict)  # node kind prefix -> greatest count
    min_sqnr: float = 20
    expects: str = "result"  # "error": must refuse; "either": may refuse or be right
    word: str = ""  # a refusal's message must contain this
    methods: tuple = ("forward",)  # all are called with the same inputs
    calibrate: slice = field(default_factory=lambda: slice(None))  # inputs used to calibrate
    evaluate: slice = field(default_factory=lambda: slice(None))  # inputs used to compare
    against: str = "float"  # or "debug": compare with the debug=True model
    inplace: bool = False
    engine: str = ""
    flow: Callable | None = None  # (api, model, qconfig_dict, calibrate) -> quantized module


def case(**options):
    def register(build):
        assert build.__name__ not in CASES and build.__doc__, build.__name__
        CASES[build.__name__] = Case(build, **options)
        return build

    return register


def traced(model, inputs, *qconfig):
    return torch.jit.trace(model.eval(), inputs[0], check_trace=False), inputs, *qconfig


def bag(inputs=None, op="embedding_bag_byte", dim=16, mode="sum", trace=False, **options):
    def forward(self, indices, offsets):
        return self.bag(indices, offsets)

    model = module(forward, bag=nn.EmbeddingBag(10, dim, mode=mode, **options))
    inputs, qconfig = inputs or bag_inputs(), {"": bag_qconfig(op)}
    return traced(model, inputs, qconfig) if trace else (torch.jit.script(model), inputs, qconfig)


def two_step(**convert_options):
    def flow(api, model, qconfig, calibrate):
        prepared = api.prepare_jit(model, qconfig)
        calibrate(prepared)
        return api.convert_jit(prepared, **convert_options)

    return flow
