"""Inference: loading trained models, predicting masks, writing them, and exporting models to ONNX."""
