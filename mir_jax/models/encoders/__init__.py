"""Encoders: one file per family, with its config, its module and its weight converter."""
