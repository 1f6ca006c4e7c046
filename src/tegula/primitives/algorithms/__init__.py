"""The algorithms. Each module holds the programs of one family, and the functions that check and launch them."""
