"""Safe quantization of torch.export graphs, on torchao's PT2E."""
