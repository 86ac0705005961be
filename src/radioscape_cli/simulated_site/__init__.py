"""The simulated sources behind `radioscape demo` and `radioscape map simulate-emitters`."""
