"""An ExportedProgram with `quantized_decomposed` ops as an ExecuTorch file for the XNNPACK delegate.

The delegate takes only some spellings of an op (`spellings`), and only certain patterns of signed Q/DQ nodes
(`layers`, `activations`). Any other op ends a delegate, and runs on ExecuTorch's slow portable kernels.
"""
