"""The default locator: an ensemble whose members are weighted by cross-validation."""
