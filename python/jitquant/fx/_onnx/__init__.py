"""ExportedProgram to ONNX."""
