"""From a float module to a quantized one."""
