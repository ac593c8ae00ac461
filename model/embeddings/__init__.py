"""Image and lesion embeddings from a pretrained encoder, as outputs of a store."""
