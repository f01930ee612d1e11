"""The commands, as functions. Each returns its result as plain data, and raises `InputError` on bad input."""
