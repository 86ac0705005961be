"""The default tracker's measurement model, which predicts each link's RSSI from a person's position."""
