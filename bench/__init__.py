"""The benchmark's driver. It starts workers, which do all the measuring, and compares them."""
