"""One call, from its key to its ending. Start with `run.py`."""
