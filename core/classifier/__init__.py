"""Inference for the classifier that predicts an ad's cluster from its features.

`features` flattens an ad's features into words and numbers, `featuriser` turns those into weighted
tokens, and `model` runs the ONNX model on the tokens. `acurt.training` makes the model.
"""
