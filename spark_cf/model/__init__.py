"""The model and its components. A component declares its columns, scores and update rule."""
