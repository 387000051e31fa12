"""From traces to a trained HGARN."""
