"""The ensemble arrays, the file format, conversion and ONNX."""
