"""The estimator base class and the training loop."""
