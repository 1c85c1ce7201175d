"""TorchScript to torch.export.

The graph is read into plain data (`ir`), what is known ahead of time is computed (`fold`), and the rest is
interpreted (`run`) while torch.export watches. torch's own converter knows neither Q/DQ nor most
scripted branches, and turns the sizes in a traced graph into data.
"""
