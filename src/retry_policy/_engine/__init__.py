"""One call, from its first attempt to its end. The same code serves every driver."""
