"""Writing other formats than TorchScript."""
