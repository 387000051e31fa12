"""The predictors of Amichi et al. (2021)."""
