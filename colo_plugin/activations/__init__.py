"""What a layer keeps for backward: offloading it, and making less of it."""
