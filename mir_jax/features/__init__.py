"""Features of a frozen encoder: batched extraction and pixel sampling."""
