"""Parameter and data validation, losses and activations, which all other subpackages use."""
