"""The baselines, each a standalone program. None imports dermprep."""
