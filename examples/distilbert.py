"""Quantize DistilBERT from the Hugging Face hub, then run the file in a process that has only torch.

pip install transformers
python examples/distilbert.py [OUTPUT.pt]
"""

import json
import subprocess
import sys

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import jitquant

REPO = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SAMPLES = [
    "A warm, funny film that earns its ending.",
    "Two hours that I will never get back.",
    "The cast does what it can with a script that goes nowhere.",
    "I expected little, and left the cinema grinning.",
]
UNSEEN = ["An absolute delight from start to finish.", "Dull, loud and far too long."]

DEPLOYED = """
import json, sys, torch

model = torch.jit.load(sys.argv[1])
kernels = str(model.inlined_graph).count("quantized::linear")
print(f"{kernels} quantized linear layers; jitquant imported: {'jitquant' in sys.modules}")
for text, tokens, in_float in json.load(sys.stdin):
    ids = torch.tensor(tokens)
    positive = model(ids, torch.ones_like(ids)).softmax(-1)[0, 1]
    print(f"{positive:7.2%} positive (float: {in_float:7.2%})  {text}")
"""


class Logits(torch.nn.Module):
    """The tracer needs tensors in and tensors out."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).logits


@torch.no_grad()
def main(path="distilbert-int8.pt"):
    tokenizer = AutoTokenizer.from_pretrained(REPO)

    def encode(text):
        tokens = tokenizer(text, return_tensors="pt")
        return tokens["input_ids"], tokens["attention_mask"]

    model = Logits(AutoModelForSequenceClassification.from_pretrained(REPO)).eval()
    traced = torch.jit.trace(model, encode(SAMPLES[0]), check_trace=False)

    result = jitquant.quantize(traced, [encode(text) for text in SAMPLES])
    print(result.report, flush=True)
    torch.jit.save(result.module, path)

    jobs = [
        (text, encode(text)[0].tolist(), model(*encode(text)).softmax(-1)[0, 1].item()) for text in UNSEEN
    ]
    subprocess.run([sys.executable, "-c", DEPLOYED, path], input=json.dumps(jobs), text=True, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
