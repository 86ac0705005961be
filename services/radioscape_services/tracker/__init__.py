"""The tracker service, which calibrates sensor networks and tracks people in their frame streams."""
