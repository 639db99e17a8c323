"""A whole mixture-of-experts layer: a sort, two grouped products and a weighted sum."""
