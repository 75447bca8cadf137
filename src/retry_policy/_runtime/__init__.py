"""What every call runs on: clocks, event loops, waiting, interrupts, logging and process-wide settings."""
