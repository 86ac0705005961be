"""The agent that executes the scheduler's orders on a receiver."""
