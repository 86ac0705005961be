"""The scheduler service: converts live sightings to receiver orders, and maintains the energy ledger."""
