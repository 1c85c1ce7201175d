"""Random TorchScript programs, quantized in every way and compared with float.

From tests/python, `python -m fuzz --seeds 0:5000` runs more of them than test_fuzz.py does.
"""
