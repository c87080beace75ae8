"""The backend of `torch.compile`. AOTAutograd gives it a forward and a backward graph."""
