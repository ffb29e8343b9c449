"""Offline evaluation on partitioned test data, the baselines, and the co-cluster plot."""
