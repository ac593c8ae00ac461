"""Evaluation of segmentations: metrics, leakage exclusions, comparisons and reports."""
