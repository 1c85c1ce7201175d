"""Questions about ATen graphs that PT2E, TorchScript and ONNX have in common."""
