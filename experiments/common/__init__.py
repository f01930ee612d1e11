"""Code shared by the experiment scripts."""
