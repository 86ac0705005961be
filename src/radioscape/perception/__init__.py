"""The perception controller, which tunes a live radio according to a plan and exposes it as a recording."""
