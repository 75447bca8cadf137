"""What is called: its kind, its parameters, and the streams among its arguments."""
