"""This package trains HGARN from traces, and loads and inspects the trained model.

HGARN is the network of the HGARN paper (Tang et al., 2022). It is defined in `models.hgarn`.
"""
