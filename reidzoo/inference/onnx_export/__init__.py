"""`export`: write a model as an ONNX file that ONNX Runtime, OpenCV and trackers can run."""

from reidzoo.inference.onnx_export.exporter import export as export
