"""One jitted update, the loop of one step, and the sequence of steps."""
