"""Running the loop: eagerly or compiled, on one device or many."""
