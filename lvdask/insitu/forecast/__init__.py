"""Forecasting the propagation of a wave, and testing convergence."""
