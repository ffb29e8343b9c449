"""The public readers, generated ratings, and train and test splits."""
