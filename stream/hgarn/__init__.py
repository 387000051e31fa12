"""Forecasting with a trained HGARN, in batches. This package needs PyTorch."""
