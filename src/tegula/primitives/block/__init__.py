"""The block-level pieces that every primitive is built from."""
