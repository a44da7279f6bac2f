"""Tree ensembles, prediction and the model file format. Independent of the training code."""
