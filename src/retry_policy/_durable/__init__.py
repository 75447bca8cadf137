"""The pending queue and the ledger."""
