"""The zoo models as torch's quantize_jit and ONNX Runtime quantize them, cached beside the zoo."""

import logging
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import zoo
from torch.ao import quantization as aq


def cached(name, write):
    path = zoo.CACHE / "peers" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # no half-written file stays
            write(Path(folder) / name)
            (Path(folder) / name).replace(path)
    return path


def cpu_seconds(call, inputs):
    start = time.process_time()
    for args in inputs:
        call(*args)
    return time.process_time() - start


def torch_file(name):
    """The result of torch's quantize_jit with its default qconfigs."""

    def write(path):
        model = torch.jit.load(zoo.build(name))
        if zoo.ZOO[name].mode == "static":
            qconfig = {"": aq.get_default_qconfig("x86")}
            result = aq.quantize_jit(model, qconfig, cpu_seconds, [zoo.data(name)["calib"]])
        else:
            result = aq.quantize_dynamic_jit(model, {"": aq.default_dynamic_qconfig})
        torch.jit.save(result, path)

    return cached(f"{name}.torch-{torch.__version__}.pt", write)


def export_onnx(name, path):
    example = zoo.data(name)["calib"][0]
    names = [f"input{i}" for i in range(len(example))]
    lengths = {n: {1: "length"} for n in names} if name in ("distilbert", "minilm") else None
    model = zoo.source(name)
    if name == "dlrm":
        model.tables = torch.nn.ModuleList(map(OneBag, model.tables))
    torch.onnx.export(model, example, path, input_names=names, dynamic_axes=lengths, dynamo=False)


class OneBag(torch.nn.Module):
    """A bag exports as an ONNX loop, which is slow. Each dlrm input is one bag: a gather and a sum."""

    def __init__(self, bag):
        super().__init__()
        self.weight = bag.weight

    def forward(self, ids, offsets):
        return torch.nn.functional.embedding(ids, self.weight).sum(0, keepdim=True)


def onnx_file(name):
    """ONNX Runtime's int8 model. silero has no source to export, so its vendor's float file stands in."""
    import onnxruntime
    from onnxruntime import quantization as oq

    class Reader(oq.CalibrationDataReader):
        def __init__(self):
            self.inputs = iter(zoo.data(name)["calib"])

        def get_next(self):
            args = next(self.inputs, None)
            return args and feed(args)

    def write(path):
        if name == "silero":
            shutil.copy(zoo.packaged("silero-vad", "silero_vad.onnx"), path)
            return
        logging.disable(logging.WARNING)
        exported, tidied = path.with_name("float.onnx"), path.with_name("tidied.onnx")
        export_onnx(name, exported)
        if zoo.ZOO[name].mode == "dynamic":
            oq.quantize_dynamic(exported, path)
            return
        oq.quant_pre_process(exported, tidied, skip_symbolic_shape=True)
        # 7-bit weights, as ONNX Runtime advises for CPUs without VNNI.
        options = {"per_channel": True, "reduce_range": True, "activation_type": oq.QuantType.QUInt8}
        oq.quantize_static(tidied, path, Reader(), **options)

    return cached(f"{name}.ort-{onnxruntime.__version__}.onnx", write)


def feed(args):
    return {f"input{i}": tensor.numpy() for i, tensor in enumerate(args)}


class OnnxModel:
    """An ONNX file that is called like the TorchScript model it came from."""

    def __init__(self, path, threads):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = 3
        # Threads that spin on after a run would take a core from whoever is timed next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.runtime = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        self.names = [node.name for node in self.runtime.get_inputs()]

    def __call__(self, *args):
        given = feed(args)
        return torch.from_numpy(self.runtime.run(None, {name: given[name] for name in self.names})[0])


class OnnxSilero(OnnxModel):
    """The ONNX file leaves the state, and the last samples of the previous chunk, to its caller."""

    def __init__(self, path, threads):
        super().__init__(path, threads)
        self.reset_states()

    def reset_states(self):
        self.state, self.tail = np.zeros((2, 1, 128), np.float32), np.zeros((1, 64), np.float32)

    def __call__(self, chunk, rate):
        samples = np.concatenate([self.tail, chunk.numpy()], 1)
        speech, self.state = self.runtime.run(
            None, {"input": samples, "state": self.state, "sr": np.array(rate)}
        )
        self.tail = samples[:, -64:]
        return torch.from_numpy(speech)
