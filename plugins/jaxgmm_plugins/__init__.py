"""The built-in trainers and scorers. They use only jaxgmm's public names, like any other plugin."""
