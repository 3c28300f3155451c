"""Reads folders and CSV files into domains, and splits, caches and augments their images."""
