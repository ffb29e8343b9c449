"""The checks that hold a batch or reject a model. Each returns a `CheckResult`."""
