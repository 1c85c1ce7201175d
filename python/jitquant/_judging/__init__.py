"""How a quantized module compares with the float one."""
