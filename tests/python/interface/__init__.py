"""The result has the model's methods, attributes and dtypes, however the model was saved."""
