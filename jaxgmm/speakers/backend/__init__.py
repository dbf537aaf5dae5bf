"""The background, its training, and how speech scores against people adapted from it."""
