"""The zoo models as torch's quantize_jit, ONNX Runtime and NNCF quantize them, cached beside the zoo.

Uninstall openvino-telemetry first: OpenVINO and NNCF work without it, and with it they report their use.
"""

import logging
import tempfile
from importlib.metadata import version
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
            for file in Path(folder).glob(f"{path.stem}.*"):
                file.replace(path.with_name(file.name))
    return path


def torch_file(name, _batch, _folder):
    """The result of torch's quantize_jit with its default qconfigs."""

    def write(path):
        model = torch.jit.load(zoo.build(name))
        if zoo.ZOO[name].mode == "static":
            qconfig = {"": aq.get_default_qconfig("x86")}
            result = aq.quantize_jit(
                model, qconfig, lambda m, calls: [m(*args) for args in calls], [zoo.data(name)["calib"]]
            )
        else:
            result = aq.quantize_dynamic_jit(model, {"": aq.default_dynamic_qconfig})
        torch.jit.save(result, path)

    return cached(f"{name}.torch-{torch.__version__}.pt", write)


class OneBag(torch.nn.Module):
    """A bag exports as an ONNX loop, which is slow. Each dlrm input is one bag: a gather and a sum."""

    def __init__(self, bag):
        super().__init__()
        self.weight = bag.weight

    def forward(self, ids, offsets):
        return torch.nn.functional.embedding(ids, self.weight).sum(0, keepdim=True)


def feed(args):
    return {f"input{i}": tensor.numpy() for i, tensor in enumerate(args)}


def calibration_feeds(name, batch):
    """Above batch 1 only speed is measured, so one batch is enough."""
    return [feed(zoo.batched(args, batch)) for args in zoo.data(name)["calib"][: None if batch == 1 else 1]]


def float_onnx(name, batch, folder):
    """silero has no source to export, so both peers run its vendor's float file."""

    def write(path):
        example = zoo.batched(zoo.data(name)["calib"][0], batch)
        names = list(feed(example))
        lengths = {n: {1: "length"} for n in names} if name in ("distilbert", "minilm") else None
        model = zoo.source(name, folder)
        if name == "dlrm":
            model.tables = torch.nn.ModuleList(map(OneBag, model.tables))
        torch.onnx.export(model, example, path, input_names=names, dynamic_axes=lengths, dynamo=False)

    return (
        zoo.packaged("silero-vad", "silero_vad.onnx")
        if name == "silero"
        else cached(f"{name}x{batch}.onnx", write)
    )


def onnx_runtime_file(name, batch, folder):
    from onnxruntime import quantization as oq

    class Reader(oq.CalibrationDataReader):
        def __init__(self):
            self.feeds = iter(calibration_feeds(name, batch))

        def get_next(self):
            return next(self.feeds, None)

    def write(path):
        logging.disable(logging.WARNING)
        # 7-bit weights, as ONNX Runtime advises for files that may meet a CPU without VNNI.
        options = {"per_channel": True, "reduce_range": True}
        if zoo.ZOO[name].mode == "dynamic":
            oq.quantize_dynamic(source, path, op_types_to_quantize=["MatMul", "Gather", "LSTM"], **options)
            return
        oq.quant_pre_process(source, path.with_name("tidied.onnx"), skip_symbolic_shape=True)
        oq.quantize_static(
            path.with_name("tidied.onnx"), path, Reader(), activation_type=oq.QuantType.QUInt8, **options
        )

    source = float_onnx(name, batch, folder)
    return source if name == "silero" else cached(f"{name}x{batch}.ort-{version('onnxruntime')}.onnx", write)


def input_names(model):
    """An input of OpenVINO's also gets the names of the ONNX nodes that it folds away, which are paths."""
    return [min(port.get_names(), key=lambda name: "/" in name) for port in model.inputs]


def openvino_file(name, batch, folder):
    import nncf
    import openvino

    def write(path):
        nncf.disable_logging()
        model = openvino.convert_model(source)
        names = input_names(model)
        feeds = [{key: given[key] for key in names} for given in calibration_feeds(name, batch)]
        has_attention = zoo.ZOO[name].mode == "dynamic" and name not in ("lstm", "dlrm")
        options = (
            {"model_type": nncf.ModelType.TRANSFORMER}
            if has_attention
            else {"preset": nncf.QuantizationPreset.MIXED}
        )
        openvino.save_model(
            nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), **options),
            path,
            compress_to_fp16=False,
        )

    source = float_onnx(name, batch, folder)
    return source if name == "silero" else cached(f"{name}x{batch}.nncf-{version('nncf')}.xml", write)


def in_onnx_runtime(path, threads):
    """The names of the file's inputs, and a function from their arrays to those of its outputs."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 3
    # Threads that spin on after a run would take a core from whoever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    runtime = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return [node.name for node in runtime.get_inputs()], lambda given: runtime.run(None, given)


def in_openvino(path, threads, **settings):
    """Likewise. By default, what is not int8 runs in bfloat16 if the CPU has that."""
    import openvino

    settings |= {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
    model = openvino.Core().compile_model(path, "CPU", settings)
    request = model.create_infer_request()
    return input_names(model), lambda given: request.infer(given, share_inputs=True).to_tuple()


class PeerModel:
    """A peer's file, called like the TorchScript model that it came from."""

    def __init__(self, names, run):
        self.names, self.run = names, run

    def __call__(self, *args):
        given = feed(args)
        return torch.from_numpy(self.run({name: given[name] for name in self.names})[0])


class PeerSilero:
    """The ONNX file leaves the state, and the last samples of the previous chunk, to its caller."""

    def __init__(self, _names, run):
        self.run = run
        self.state, self.tail = np.zeros((2, 1, 128), np.float32), np.zeros((1, 64), np.float32)

    def __call__(self, chunk, rate):
        samples = np.concatenate([self.tail, chunk.numpy()], 1)
        speech, self.state = self.run({"input": samples, "state": self.state, "sr": np.array(rate)})
        self.tail = samples[:, -64:]
        return torch.from_numpy(speech)
