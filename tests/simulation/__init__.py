"""Random programs of nested policies, run against a model server that fails, and checked against invariants.

It uses the public interface, so it can be run on any release. `python -m tests.simulation --help` runs more seeds.
"""
