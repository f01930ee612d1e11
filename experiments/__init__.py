"""One script for each setting or table of the papers. They use only the public API of `mir_jax`."""
