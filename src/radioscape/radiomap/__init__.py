"""RSSI surveys, radio maps and device localization."""
