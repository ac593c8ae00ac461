"""Lesion classification with linear models on handcrafted features and embeddings."""
