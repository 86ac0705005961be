"""Live radios, through SoapySDR."""
