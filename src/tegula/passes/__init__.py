"""Passes that do not depend on a target. Each is a function from a kernel to a kernel."""
