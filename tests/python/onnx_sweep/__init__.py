"""Compares ONNX Runtime with torch on every op that `export_onnx` takes without a warning.

Run `python -m onnx_sweep` in tests/python.
"""
