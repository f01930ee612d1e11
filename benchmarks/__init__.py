"""Speed measurements beside PyTorch, and the PyTorch implementation of MiR that the parity tests use."""
