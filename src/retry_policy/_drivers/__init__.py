"""Drivers call, catch, ask the run what to do, and sleep. They decide nothing."""
