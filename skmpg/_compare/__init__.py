"""Cross-validate the network beside other models, each treated fairly."""
