"""The server process: replica, health, status, and the private Redis of `radioscape up`."""
