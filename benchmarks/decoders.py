"""Language models as they are served: a `prefill` and a `step` method with a cache, and no `forward`."""

from __future__ import annotations

from pathlib import Path

import torch
import zoo
from torch import Tensor, nn
from torch.jit import ScriptModule

from jitquant import Call

REPOS = {"gpt2": "openai-community/gpt2", "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TOKENS, PROMPT_TOKENS, SENTENCES_A_TEXT, N_CALIB, N_EVAL = 64, 20, 8, 16, 12
SST2_SPACING = {" ,": ",", " .": ".", " '": "'", " n't": "n't"}

Cache = tuple[Tensor, ...]  # keys and values in turn, layer by layer


class Served(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def prefill(self, ids: Tensor) -> tuple[Tensor, Cache]:
        return self._extend(ids, (), 0)

    def step(self, ids: Tensor, past: Cache) -> tuple[Tensor, Cache]:
        return self._extend(ids, past, past[0].size(2))

    def _extend(self, ids: Tensor, past: Cache, start: int) -> tuple[Tensor, Cache]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for index in range(len(past) // 2):
            cache.update(past[2 * index], past[2 * index + 1], index)
        places = torch.arange(start + ids.size(1))
        mask = (places > places[start:, None]) * torch.finfo(torch.float32).min
        logits = self.model(
            input_ids=ids,
            past_key_values=cache,
            position_ids=places[None, start:],
            attention_mask=mask[None, None],
        ).logits
        return logits, tuple(part for layer in cache.layers for part in (layer.keys, layer.values))


def texts(name: str, folder: Path | None) -> tuple[list[Tensor], list[Tensor]]:
    """Token ids of joined SST-2 sentences, to calibrate on and to judge on."""
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(REPOS[name])
    sentences, found = [text for text, _ in zoo.sst2_rows(folder)], []
    for start in range(0, SENTENCES_A_TEXT * (N_CALIB + N_EVAL), SENTENCES_A_TEXT):
        text = " ".join(each.strip().capitalize() for each in sentences[start : start + SENTENCES_A_TEXT])
        for spaced, tight in SST2_SPACING.items():
            text = text.replace(spaced, tight)
        found.append(tokenize(text, return_tensors="pt").input_ids[:, :TOKENS])
    return found[:N_CALIB], found[N_CALIB:]


@torch.no_grad()
def calls(model: Served | ScriptModule, ids: Tensor) -> list[Call]:
    """One of each method."""
    past = model.prefill(ids[:, :PROMPT_TOKENS])[1]
    return [Call("prefill", ids), Call("step", ids[:, PROMPT_TOKENS, None], past)]


@torch.no_grad()
def build(name: str, example: Tensor) -> Path:
    from transformers import AutoModelForCausalLM

    path = zoo.CACHE / f"{name}.pt"
    if not path.exists():
        source = AutoModelForCausalLM.from_pretrained(
            REPOS[name], attn_implementation="eager", dtype=torch.float32
        )
        model = Served(source).eval()
        examples = {call.method: call.args for call in calls(model, example)}
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.jit.trace_module(model, examples, check_trace=False).save(path)
    return path
