"""Folders -> domains, splits, the image cache and augmentation."""
