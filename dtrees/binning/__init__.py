"""Feature binning: sketches, cuts, the layout of binned rows and the encoder."""
