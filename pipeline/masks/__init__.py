"""Binary masks: decoding, rasterization, run-length encoding, morphology and ground-truth resolution."""
