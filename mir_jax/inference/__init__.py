"""Whole scenes: mapping them window by window, scoring the maps, and writing them."""
