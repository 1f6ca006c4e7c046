"""What the front ends share: reading a function's source, and knowing when a trace is out of date."""
