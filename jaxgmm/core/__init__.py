"""Pure, jitted mathematics. Nothing here reads files or knows a plugin."""
