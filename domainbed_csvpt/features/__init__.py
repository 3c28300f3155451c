"""Features in, head out: plain functions on the features of images."""
