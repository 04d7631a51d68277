"""Long runs under faults. `ci/soak` runs them."""
