"""int8 quantization for TorchScript models."""
