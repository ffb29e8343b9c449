"""CF-cluMA. `method` states the algorithm, and the other modules implement its steps."""
