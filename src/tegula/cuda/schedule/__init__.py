"""Scheduling: which unit (copy engine, tensor cores, ALUs) does what, and when.

Every decision here follows from the statements' dependences and from the device's budget. No pass knows what a
kernel computes.
"""
