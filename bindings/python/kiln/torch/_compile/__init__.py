"""torch.compile(model, backend="kiln"). backend.py has the order of the steps."""
