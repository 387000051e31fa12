"""HGARN, the second paper's network. This package needs only torch, NumPy and safetensors.

Y. Tang, J. He and Z. Zhao, "HGARN: Hierarchical Graph Attention Recurrent Network for Human
Mobility Prediction", 2022.
"""
