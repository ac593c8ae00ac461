"""Run directories: the configuration, training images, weights and results of a trained network."""
