"""From a raised error or a returned value to a verdict. Nothing here waits, and no client is imported."""
