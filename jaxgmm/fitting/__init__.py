"""The one loop that runs any trainer, and how data reaches it."""
