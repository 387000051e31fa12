"""This package is HGARN, a neural network that forecasts the next place and the next activity.

It needs only torch, NumPy and safetensors. It implements the HGARN paper (Tang et al., 2022):

Y. Tang, J. He and Z. Zhao, "HGARN: Hierarchical Graph Attention Recurrent Network for Human
Mobility Prediction", 2022.
"""
