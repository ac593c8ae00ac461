"""The declarations of the stored arrays, and the preprocessor that computes them from an image."""
