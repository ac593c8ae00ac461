"""Samples from one or more stores: selection, leakage checks, and conversion to tensors."""
