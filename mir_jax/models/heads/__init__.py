"""Heads: the modules that turn an encoder's feature maps into logits."""
