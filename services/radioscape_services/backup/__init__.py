"""Backup of all user data in Redis to a file, and its restoration."""
