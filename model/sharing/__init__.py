"""`share`: a run that can be published, and its model card."""
