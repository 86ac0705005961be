"""Device-free tracking of people from the link RSSI of a wireless sensor network."""
