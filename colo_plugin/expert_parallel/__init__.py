"""Expert parallelism: each rank holds whole experts, and tokens travel to them."""
