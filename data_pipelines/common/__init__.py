"""Code shared by the benchmark builders."""
