"""`python -m mir_jax` is the `mir` command."""

from mir_jax.cli import main

raise SystemExit(main())
